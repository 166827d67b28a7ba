"""Reachability over a whole episode: which actions still leave room for a final answer, and how much."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from rollout.constraints import Choice, Constraint, FreeText, ThinkThenAnswer, ToolCalls, Vocabulary
from rollout.constraints.composition import DEFAULT_SLACK
from rollout.constraints.tools import Leaving
from rollout.errors import BudgetError, InputError

Thinking = Mapping[str, Any] | None  # the options of ThinkThenAnswer, which then wraps every turn


class Workflow:
    """The orders in which tools may be called: {state: {tool: next state}}. The answer comes only in a goal state."""

    def __init__(
        self, transitions: Mapping[Any, Mapping[str, Hashable]], start: Hashable, goals: Iterable[Hashable] | Hashable
    ) -> None:
        if not isinstance(transitions, Mapping) or not all(isinstance(out, Mapping) for out in transitions.values()):
            raise InputError("a workflow's transitions are {state: {tool: next state}}")
        self.transitions: dict[Hashable, dict[str, Hashable]] = {s: dict(out) for s, out in transitions.items()}
        self.start = start
        self.goals = set(goals) if isinstance(goals, Iterable) and not isinstance(goals, str) else {goals}
        states = {*transitions, *(target for out in transitions.values() for target in out.values())}
        if unknown := {start, *self.goals} - states:
            raise InputError(f"the state {unknown.pop()!r} is in no transition of the workflow")


_ANY_ORDER = Workflow({"": {"": ""}}, "", "")  # with the whole action as its one tool


class Move(NamedTuple):
    constraint: Constraint
    cost: int  # its shortest form
    leaves: int  # the tokens that the episode needs after it
    target: Hashable


def with_thinking(constraint: Constraint, thinking: Thinking) -> Constraint:
    if thinking is None:
        return constraint
    if not isinstance(thinking, Mapping) or thinking.keys() - {"delimiter", "opening", "separator", "reserve"}:
        raise InputError(f"thinking is a mapping of delimiter, opening, separator and reserve, not {thinking!r:.80}")
    return ThinkThenAnswer(constraint, **thinking)


class Plan:
    """For one action and one answer. `gap` is the fewest tokens between two turns."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        action: Constraint | None,
        answer: Constraint | None,
        workflow: Workflow | None,
        thinking: Thinking,
        gap: int,
        answer_tokens: int | None,
    ) -> None:
        self._workflow, self._gap, self.start = workflow or _ANY_ORDER, gap, (workflow or _ANY_ORDER).start
        actions = _actions(action, workflow, preamble=answer is None)
        self._actions = {name: with_thinking(own, thinking) for name, own in actions.items()}
        self._costs = {name: own.compile(vocabulary).min_tokens for name, own in self._actions.items()}
        if answer is None:
            answer = _plain_text(action)
        self._answer = with_thinking(answer, thinking)
        bare = answer.compile(vocabulary)
        self._least = self._answer.compile(vocabulary).min_tokens
        room = max(self._least, answer_tokens or bare.longest(bare.min_tokens + DEFAULT_SLACK))
        # _needs[n][state] is the fewest tokens that end the episode within n turns. It stops growing at a fixed point.
        self._needs: list[dict[Hashable, int]] = [{}, dict.fromkeys(self._workflow.goals, room)]
        while self._needs[-1] != self._needs[-2]:
            turns = len(self._needs)
            onward = {
                state: min(move.cost + move.leaves for move in moves)
                for state in self._workflow.transitions
                if (moves := self.moves(state, turns))
            }
            self._needs.append(onward | self._needs[1])

    def need(self, state: Hashable, turns: int) -> float:
        """The tokens to keep for the rest of the episode, or infinity if these turns are too few."""
        return self._needs[min(turns, len(self._needs) - 1)].get(state, math.inf)

    def moves(self, state: Hashable, turns: int) -> list[Move]:
        """The actions after which the episode can end in the turns left, this one among them."""
        return [
            Move(self._actions[name], self._costs[name], self._gap + int(need), target)
            for name, target in self._workflow.transitions.get(state, {}).items()
            if name in self._actions and (need := self.need(target, turns - 1)) < math.inf
        ]

    def offer(self, state: Hashable, turns: int, tokens: int, may_answer: bool) -> tuple[Constraint, str | None]:
        """The next turn's constraint, and "turns" or "tokens" if their lack leaves no action."""
        moves, is_goal = self.moves(state, turns), state in self._workflow.goals
        fits = any(move.cost + move.leaves <= tokens for move in moves)
        if not fits and not (is_goal and tokens >= self._least):
            if (need := self._least if is_goal else self.need(state, turns)) == math.inf:
                raise BudgetError(f"the workflow cannot get from {state!r} to a goal and an answer in {turns} turns")
            raise BudgetError(f"budget {tokens} is below the {need} tokens that the episode needs")
        # A move that does not fit stays in, masked, so that the automaton is the same from turn to turn.
        options: list[Constraint] = [Leaving(move.constraint, move.leaves) for move in moves]
        options += [self._answer] * (is_goal and (may_answer or not fits))
        lack = None if fits or not self.moves(state, len(self._needs)) else "tokens" if moves else "turns"
        return (options[0] if len(options) == 1 else Choice(options)), lack


def _plain_text(action: Constraint | None) -> Constraint:
    return ToolCalls(action.tools, choice="none", format=action.format) if isinstance(action, ToolCalls) else FreeText()


def _actions(action: Constraint | None, workflow: Workflow | None, preamble: bool) -> dict[str, Constraint]:
    """By the workflow's names. Without `preamble`, no text comes before a call: it would let a wrong answer start."""
    if not isinstance(action, ToolCalls):
        if workflow and action:
            raise InputError("a workflow needs an environment whose action is ToolCalls")
        return {"": action} if action else {}
    if workflow and action.parallel:
        raise InputError("a workflow takes one call a turn, so its ToolCalls may not be parallel")
    tools = {tool["function"]["name"]: tool for tool in action.tools}

    def calls(names: list[str]) -> Constraint:
        options: Any = {"parallel": action.parallel, "preamble": action.preamble and preamble}
        return ToolCalls([tools[name] for name in names], format=action.format, **options)

    if workflow is None:
        return {"": calls(action.names)} if action.names else {}
    if unknown := {name for out in workflow.transitions.values() for name in out} - tools.keys():
        raise InputError(f"the workflow names the tool {min(unknown)!r}, which is not among {list(tools)}")
    return {name: calls([name]) for name in action.names}
