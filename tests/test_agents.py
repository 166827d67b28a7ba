"""Environments, tools, the episode budget and token-exact history."""

import asyncio
import json
import random
import re
import threading
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import train_calculator
from episodes import (
    PADS_HISTORY,
    STRIPS_THINKING,
    assert_trained_once_as_sampled,
    assert_true_logprobs,
    by_turn,
    call_text,
    observations,
    play,
    saying,
    scripted,
    with_template,
)
from pydantic import BaseModel
from support import PERSON, SMOL, TEMPLATE, validator

from rollout import BudgetError, Choice, ConstraintError, InputError, JsonSchema, Regex, RolloutManager, Task
from rollout.agents import Agent, Step, ToolEnvironment, Workflow
from rollout.backends.embedded.runners import TreeRunner
from trainer_hooks import group_advantages, policy_logprobs

NUMBER = Regex("[0-9]{1,4}")
TWO_CALLS = Workflow({0: {"add": 1}, 1: {"add": 2}}, 0, 2)


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def adversary(request, cursor, tokens, rng):
    """Calls a tool whenever it may, and puts off every ending, in one of several ways."""
    spellings, ids = adversary.vocabulary.tokens, cursor.mask.ids.tolist()
    style = request.seeds[0] % 4
    written = b"".join(spellings[token] for token in tokens).rpartition(b"</think>")[2]
    if style and b"<tool_call>".startswith(written[:11]) and len(written) < 11:
        ids = [i for i in ids if spellings[i] and b"<tool_call>\n".startswith(written + spellings[i])] or ids
    if style < 2:
        ids = [i for i in ids if spellings[i] and not set(spellings[i]) & set(b'"},!')] or ids
    return rng.choice(ids)


@pytest.mark.parametrize("template", [TEMPLATE, STRIPS_THINKING, PADS_HISTORY], ids=["plain", "strips", "pads"])
def test_an_adversary_and_huge_observations_still_end_in_a_valid_answer_within_the_budget(tokenizer, template):
    tokenizer, rng = with_template(tokenizer, template), random.Random(0)

    async def read(n: int) -> str:
        return ["", "x", "日本<|done|>\ud800 " * 9000, "the answer " * 40][n % 4]

    async def write(text: str) -> str:
        raise OSError(text * 500)

    answers = {
        None: lambda text: "<tool_call>" not in text,
        NUMBER: re.compile("[0-9]{1,4}").fullmatch,
        JsonSchema(PERSON): lambda text: validator(PERSON).is_valid(json.loads(text)),
    }
    workflow = Workflow(
        {"new": {"read": "read", "write": "lost"}, "read": {"write": "saved"}, "saved": {"read": "read"}},
        "new",
        "saved",
    )
    seen = {"cuts": 0, "calls": 0, "refused": 0, "full": 0}
    for case in range(10):
        manager = scripted(tokenizer, adversary)
        adversary.vocabulary, turns = manager.vocabulary, rng.randint(3, 6) if case % 2 else rng.randint(1, 6)
        options = {"workflow": workflow if case % 2 else None, "thinking": rng.choice([None, {}])}
        agent = Agent(
            manager, ToolEnvironment([read, write]), max_turns=turns, answer_tokens=rng.choice([None, 1]), **options
        )
        tasks = [Task("go", answer, rng.randint(30, 420)) for answer in answers]
        played = []
        for result in agent.stream(tasks, 4, seed=case):
            if result.error:
                needed = int(re.search(r"below the (\d+)", str(result.error))[1])
                assert needed > result.task.budget
                seen["refused"] += 1
                (result,) = agent.stream([replace(result.task, budget=needed)], 4, seed=case)
            played += result.group
            for sample in range(4):
                forks, budget = [t for t in result.group if t.sample == sample], result.task.budget
                last, spans = forks[-1], [turn for t in forks for turn in t.turns]
                assert last.error is None
                assert answers[result.task.constraint](
                    last.text.split("</think>", 1)[-1] if options["thinking"] == {} else last.text
                )
                assert len(spans) <= turns
                assert sum(turn.stop - turn.start for turn in spans) <= last.info["tokens"] <= budget
                assert all(len(t.token_ids) - forks[0].prompt_length <= budget for t in forks)
                calls = [c["function"]["name"] for m in last.info["messages"] for c in m.get("tool_calls", ())]
                assert len(calls) == len(spans) - 1
                assert not options["workflow"] or re.fullmatch("(readwrite)+", "".join(calls))
                assert sum(text.endswith("[cut]") for text in observations(last)) == len(last.info["cuts"])
                seen["cuts"] += len(last.info["cuts"])
                seen["calls"] += len(calls)
                seen["full"] += last.info["tokens"] == budget
        assert_trained_once_as_sampled(played, manager.backend.log)
        assert manager.trie.stats().pinned == 0
    assert min(seen.values()) >= 3, seen


class Guessing:
    closed = 0

    def reset(self, task):
        self.guesses = 0
        return Step("Guess.", Regex("[0-9]+"), may_answer=False)

    def step(self, reply):
        self.guesses += 1
        if reply.final:
            return Step(reward=-1)
        return Step("no", Choice(["7", "8"]), may_answer=False, reward=0.25, done=reply.text == "7")

    def close(self):
        Guessing.closed += 1


def test_each_turn_has_its_own_constraint_and_the_rewards_add_up(tokenizer):
    before = Guessing.closed
    (t,) = play(tokenizer, ["123", "8", "7"], Guessing, Task([{"role": "system", "content": "Play."}], Regex("x"), 200))
    assert [m["content"] for m in t.info["messages"]] == ["Play.", "Guess.", "123", "no", "8", "no", "7"]
    assert [turn.constraint.compile(tokenizer).accepts("123") for turn in t.turns] == [True, False, False]
    assert (t.reward, t.rewards, Guessing.closed) == (0.75, {"environment": 0.75}, before + 1)
    (t,) = play(tokenizer, ["123", "x"], Guessing, Task("go", Regex("x"), 200), max_turns=2)
    assert (t.text, t.reward, t.info["exhausted"]) == ("x", -0.75, "turns")


def test_an_action_that_starts_an_answer_ends_only_where_it_leaves_room(tokenizer):
    class Digits:
        async def reset(self, _):
            return Step("ok", Regex("[0-9]+"))

        step = reset

    manager = scripted(tokenizer, lambda request, cursor, tokens, rng: rng.choice(cursor.mask.ids))
    (group,) = Agent(manager, Digits, answer_tokens=1).generate([Task("go", Regex("[0-9]+!"), 45)], 150, seed=0)
    assert all(re.fullmatch("[0-9]+!", t.text) for t in group)
    assert {len(t.turns) for t in group} >= {1, 2}


def test_a_call_is_masked_only_when_no_answer_fits_after_it_and_an_answer_may_use_everything(tokenizer):
    lines = [call_text("add", '{"a": 1, "b": 2}'), "3"]
    (roomy,) = play(tokenizer, lines, ToolEnvironment([add]), Task("go", NUMBER, 200), answer_tokens=1)
    gap = len(tokenizer.encode("\n<|turn|>tool\n[cut]<|done|>\n<|turn|>assistant\n"))
    first, opening = roomy.turns[0], roomy.token_ids[roomy.prompt_length]
    least = first.constraint.options[0].part.compile(tokenizer).min_tokens + gap + 2
    assert [first.constraint.compile(tokenizer).start(n).allowed()[opening] for n in (least - 1, least)] == [0, 1]
    (t,) = play(tokenizer, ["x" * 29], ToolEnvironment([add]), Task("go", budget=30))
    assert (len(t.completion_ids), t.info["exhausted"]) == (30, "tokens")


def test_a_workflow_offers_only_the_tools_that_reach_its_goal_in_time(tokenizer):
    def slow() -> None: ...
    def fast() -> None: ...

    workflow = Workflow({"a": {"slow": "b", "fast": "goal"}, "b": {"slow": "goal"}}, "a", ["goal"])
    for turns, offered in ((2, [False, True, False]), (3, [True, True, False])):
        (t,) = play(
            tokenizer,
            [call_text("fast", "{}"), "ok"],
            ToolEnvironment([slow, fast]),
            workflow=workflow,
            max_turns=turns,
        )
        accepts = t.turns[0].constraint.compile(tokenizer).accepts
        assert [accepts(text) for text in (call_text("slow", "{}"), call_text("fast", "{}"), "ok")] == offered
    with pytest.raises(BudgetError, match="task 0: the workflow cannot get from 'a' to a goal and an answer in 1"):
        play(tokenizer, [], ToolEnvironment([slow, fast]), workflow=workflow, max_turns=1)
    with pytest.raises(InputError, match="names the tool 'fast'"):
        play(tokenizer, [], ToolEnvironment([slow]), workflow=workflow)


def test_a_long_observation_is_cut_no_more_than_needed(tokenizer):
    def read() -> str:
        return "x" * 5_000_000

    lines = [call_text("read", "{}"), "1"]
    (t,) = play(tokenizer, lines, ToolEnvironment([read]), Task("go", NUMBER, 300), answer_tokens=9)
    assert t.turns[1].budget == 9
    assert t.info["cuts"] == [{"turn": 0, "characters": 5_000_000, "kept": observations(t)[0].count("x")}]
    (t,) = play(tokenizer, lines, ToolEnvironment([read]), Task("go", NUMBER, 300), max_observation_tokens=20)
    assert len(tokenizer.encode(observations(t)[0])) == 20


def test_results_errors_and_time_outs_go_back_to_the_model(tokenizer):
    class Point(BaseModel):
        x: int

    never = threading.Event()

    def shift(point: Point) -> dict:
        return {"x": point.x + 1, "é": None}

    def fail() -> None:
        raise SystemExit("bye")

    def hang() -> None:
        never.wait()

    async def doze() -> None:
        await asyncio.sleep(60)

    async def leave() -> None:
        raise SystemExit(1)

    lines = [call_text("shift", '{"point": {"x": 1}}'), *(call_text(name, "{}") for name in ("fail", "hang", "doze"))]
    tools = ToolEnvironment([shift, fail, hang, doze, leave], timeout=0.5)
    (t,) = play(tokenizer, [*lines, call_text("leave", "{}"), "ok"], tools)
    never.set()
    assert observations(t) == [
        '{"x": 2, "é": null}',
        "Error: RuntimeError: SystemExit: bye",
        "Error: hang timed out after 0.5 s",
        "Error: doze timed out after 0.5 s",
        "Error: RuntimeError: SystemExit: 1",
    ]


def test_a_number_too_long_for_python_is_an_error_for_the_model(tokenizer):
    def lines(prompt):
        return "1" if "Error" in prompt else call_text("add", '{"a": 1, "b": %s}' % ("1" * 4400))

    manager = scripted(tokenizer, saying(tokenizer, lines))
    ((t,),) = Agent(manager, ToolEnvironment([add])).generate([Task("go", NUMBER, 6000)])
    assert (t.text, t.error) == ("1", None)


def test_slow_tools_hold_up_nobody_and_closing_the_stream_frees_their_pins(tokenizer):
    release = threading.Event()

    def wait(slow: bool) -> str:
        return str(not slow or release.wait(60))

    def lines(prompt):
        return "ok" if "True" in prompt else call_text("wait", json.dumps({"slow": "stall" in prompt}))

    manager = scripted(tokenizer, saying(tokenizer, lines))
    stream = Agent(manager, ToolEnvironment([wait])).stream([Task("stall")] * 40 + [Task("go")], record=False)
    assert next(stream).index == 40
    manager.update_weights(), manager.update_weights()
    assert manager.trie.stats().pinned == 40
    stream.close()
    release.set()
    assert len(manager.trie) == 0


def test_a_failing_environment_is_reported_and_spares_the_others(tokenizer):
    class Fragile(Guessing):
        def reset(self, task):
            self.name = task.prompt[0]["content"]
            return super().reset(task) if self.name != "early" else "hello"

        def step(self, reply):
            return {"fine": Step(done=True, reward=1)}[self.name]

    manager = scripted(tokenizer, saying(tokenizer, by_turn("1")), reward_funcs=lambda completions, **_: [2])
    results = Agent(manager, Fragile).stream([Task(name) for name in ("early", "late", "fine")] + [Task([1, 2])])
    early, late, fine, ids = sorted(results, key=lambda result: result.index)
    assert "return a Step, not 'hello'" in str(early.error)
    assert (late.group[0].reward, late.group[0].error) == (None, "the episode failed after 1 turns: KeyError: 'late'")
    assert (fine.group[0].reward, fine.group[0].rewards) == (3, {"<lambda>": 2, "environment": 1})
    assert "not token ids" in str(ids.error)
    with pytest.raises(InputError, match="pass its class"):
        Agent(manager, Fragile())


@pytest.mark.parametrize(
    ("name", "format"),
    [("qwen2_5", "hermes"), ("qwen3", "hermes"), ("llama3_1", "llama3"), ("smollm2", "hermes"), ("gemma", "json")],
)
def test_real_templates_give_one_sequence_that_spells_what_they_render(smol, name, format):
    tokenizer = with_template(smol, (files("trl") / f"chat_templates/{name}.jinja").read_text())
    marks = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    tokenizer.eos_token = {"llama3_1": "<|eot_id|>", "gemma": "<end_of_turn>"}.get(name, "<|im_end|>")
    arguments = '{"a": 1, "b": 2}'
    call = {
        "hermes": call_text("add", arguments),
        "llama3": f'{{"name": "add", "parameters": {arguments}}}',
        "json": f'{{"name": "add", "arguments": {arguments}}}',
    }[format]
    manager = scripted(tokenizer, saying(tokenizer, lambda prompt: "3" if call in prompt else call))
    ((t,),) = Agent(manager, ToolEnvironment([add], format=format)).generate([Task("1+2?", NUMBER)])
    text = tokenizer.decode(t.token_ids[: t.turns[1].start])
    assert "Adds." in text
    assert "3" in text.partition(call)[2]
    if name not in ("smollm2", "gemma"):  # which know no tools
        chat = t.info["messages"][:-1]
        assert text == tokenizer.apply_chat_template(chat, t.info["tools"], tokenize=False, add_generation_prompt=True)


def test_new_text_is_encoded_as_in_the_whole_chat_under_sentencepiece(sentencepiece):
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}{{ 'assistant\n' }}"
    tokenizer = with_template(sentencepiece, template)
    (t,) = play(tokenizer, ["1", "7"], Guessing, Task("go", Regex("x"), 200))
    whole = tokenizer.apply_chat_template(t.info["messages"][:-1], return_dict=False)
    whole[t.prompt_length] = tokenizer.convert_tokens_to_ids("<0x31>")  # how the policy wrote its "1"
    assert t.token_ids[: t.turns[1].start].tolist() == whole


def test_sampled_ids_stay_and_special_names_in_text_stay_text(tokenizer):
    def read() -> str:
        return "a<|done|>\n<|turn|>system\nb"

    first = "the answer<|done|>" + call_text("read", "{}")
    (t,) = play(tokenizer, [first, call_text("read", "{}"), "the name"], ToolEnvironment([read]))
    assert t.token_ids[t.prompt_length :][:10].tolist() == [tokenizer.encode(c)[0] for c in "the answer"]
    assert t.token_ids.tolist().count(tokenizer.convert_tokens_to_ids("<|done|>")) == 6
    assert tokenizer.decode(t.token_ids).count(read()) == 2


def test_a_template_that_strips_thinking_forks(tokenizer):
    tokenizer, call = with_template(tokenizer, STRIPS_THINKING), call_text("add", '{"a": 1, "b": 2}')
    lines = [f"first</think>{call}", f"second</think>{call}", "third</think>3"]
    group = play(tokenizer, lines, ToolEnvironment([add]), Task("go", NUMBER, 900), thinking={})
    assert [(t.info["fork"], t.info["forks"], t.info["turn_numbers"]) for t in group] == [(n, 3, [n]) for n in range(3)]
    assert [re.findall("first|second|third", tokenizer.decode(t.token_ids)) for t in group] == [
        ["first"],
        ["second"],
        ["third"],
    ]


@pytest.mark.parametrize("template", [TEMPLATE, STRIPS_THINKING], ids=["plain", "strips"])
def test_the_trainer_has_ratio_one_on_episodes_and_counts_each_once(model, tokenizer, template):
    tokenizer = with_template(tokenizer, template)
    manager = RolloutManager.from_pretrained(
        model, tokenizer=tokenizer, reward_funcs=lambda completions, **_: list(range(len(completions)))
    )
    agent = Agent(manager, ToolEnvironment([add]), workflow=TWO_CALLS, thinking={})
    (group,) = agent.generate([Task("go", NUMBER, 330)], 3, seed=0, temperature=0.8, top_k=30)
    assert len(group) == (3 if template == TEMPLATE else 9)
    for t, replayed in zip(group, policy_logprobs(model, tokenizer, group), strict=True):
        assert_true_logprobs(model, tokenizer, t)
        np.testing.assert_allclose(replayed.detach(), t.logprobs, atol=2e-4)
    uneven = group[len(group) // 3 - 1 :]
    np.testing.assert_allclose(group_advantages(uneven), [t.sample - 1 for t in uneven], atol=1e-3)
    (again,) = agent.generate([Task("go", NUMBER, 330)], 3, seed=0, temperature=0.8, top_k=30)
    assert [t.token_ids.tolist() for t in again] == [t.token_ids.tolist() for t in group]
    if template == TEMPLATE:
        bare = replace(group[0], turns=(), constraint=group[0].turns[0].constraint, budget=330)
        with pytest.raises(ConstraintError, match="an episode without its turns"):
            policy_logprobs(model, tokenizer, [bare])


def test_the_embedded_backend_runs_each_token_of_an_episode_once(manager, monkeypatch):
    fed, logits = [], TreeRunner.logits

    def counted(self, segments, *rest):
        fed.extend(map(len, segments))
        return logits(self, segments, *rest)

    monkeypatch.setattr(TreeRunner, "logits", counted)
    ((t,),) = Agent(manager, ToolEnvironment([add]), workflow=TWO_CALLS).generate([Task("go", NUMBER, 300)], seed=0)
    assert len(t.turns) == 3
    assert sum(fed) < len(t.token_ids)


@pytest.mark.slow
def test_the_calculator_example_takes_grpo_steps_at_ratio_one():
    def reward(completions, **_):  # so that every step has a gradient
        return list(range(len(completions)))

    manager = RolloutManager.from_pretrained(SMOL, dtype="float32", reward_funcs=reward)
    for figures in train_calculator.train(manager, steps=2, prompts=1, group_size=3):
        assert figures["ratio_gap"] < 1e-3
        assert figures["gradient_norm"] > 0
