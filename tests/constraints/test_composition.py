import json
import pickle
import random
import re
from typing import Literal

import pytest
from support import PERSON, closed, random_walk, strict_loads, validator, walked_text

from rollout import (
    BudgetError,
    Choice,
    Constraint,
    ConstraintError,
    FreeText,
    JsonSchema,
    Regex,
    Sequence,
    StateMachine,
    ThinkThenAnswer,
    ToolCalls,
    Until,
)

NUMBER = Regex("-?[0-9]{1,9}")


def forecast(city: str, days: int = 1, unit: Literal["c", "f"] = "c"):
    """The weather."""


TOOLS = [
    forecast,
    {"type": "function", "function": {"name": "add", "parameters": closed(a={"type": "number"}, b={"type": "number"})}},
    {"name": "now"},
]


def test_a_sequence_of_parts_and_choices(real_tokenizer):
    constraint = Sequence(["Plan: ", Until("\n\n"), Choice([NUMBER, "none", JsonSchema({"type": "boolean"})]), "!"])
    automaton, rng = constraint.compile(real_tokenizer), random.Random(0)
    pattern = r"(?s)Plan: ((?!\n\n).)*\n\n(-?[0-9]{1,9}|none|true|false)!"
    for slack in (0, 1, 2, 20, 20):
        assert re.fullmatch(pattern, walked_text(automaton, automaton.min_tokens + slack, rng))
    assert automaton.accepts("Plan: a\nb\n\n12!")
    assert not automaton.accepts("Plan: a\n\nb\n\n12!")


def test_a_special_token_comes_only_where_it_is_named(tokenizer):
    close = tokenizer.convert_tokens_to_ids("</think>")
    automaton = Sequence([Until("</think>"), FreeText()]).compile(tokenizer)
    assert automaton.min_tokens == 2
    assert close in automaton.start(9).mask
    assert close not in automaton.replay([close], 9).mask
    assert automaton.accepts("a</think>b")
    with pytest.raises(ConstraintError):
        automaton.replay(tokenizer.encode("</thi") + tokenizer.encode("nk>"), 99)
    with pytest.raises(ConstraintError, match="end token"):
        Sequence(["<|end|>", "a"]).compile(tokenizer)


def think_for_ever(automaton, budget, filler):
    """Takes the filler while it may, then the token that leads out. Returns the cursor at the answer."""
    cursor, text = automaton.start(budget), b""
    while not text.endswith((b"</think>", b"####")):
        token = filler if filler in cursor.mask else int(cursor.mask.ids[0])
        cursor.advance(token)
        text += automaton.vocabulary.spelling(token)
    return cursor


@pytest.mark.parametrize(("name", "delimiter"), [("tokenizer", "</think>"), ("smol", "####"), ("smol", "</think>")])
@pytest.mark.parametrize(
    ("answer", "reserve", "left"), [(NUMBER, 6, 7), (NUMBER, None, 11), (NUMBER, 0, 2), (Regex("[0-9]+"), None, 34)]
)
def test_thinking_is_closed_in_time_for_the_reserve(request, name, delimiter, answer, reserve, left):
    tokenizer = request.getfixturevalue(name)
    constraint = ThinkThenAnswer(answer, delimiter=delimiter, reserve=reserve)
    automaton = constraint.compile(tokenizer)
    cursor = think_for_ever(automaton, 60, tokenizer.encode("x")[0])
    assert cursor.remaining == left
    cursor.advance(tokenizer.encode("7")[0])
    cursor.advance(tokenizer.eos_token_id)
    assert cursor.finish_reason == "budget"


def test_thinking_that_ends_by_itself_is_a_stop(smol):
    constraint = ThinkThenAnswer(JsonSchema(PERSON), delimiter="</think>", opening="<think>", separator="\n")
    text = '<think>Ann is 7.</think>\n{"name": "Ann", "age": 7}'
    assert constraint.compile(smol).replay([*smol.encode(text), smol.eos_token_id], 100).finish_reason == "stop"
    assert constraint.split(text) == ("Ann is 7.", '{"name": "Ann", "age": 7}')


@pytest.mark.parametrize("name", ["tokenizer", "smol"])
@pytest.mark.parametrize("form", ["hermes", "llama3", "json"])
@pytest.mark.parametrize("choice", ["required", "auto", "add"])
@pytest.mark.parametrize("parallel", [False, True])
def test_tool_calls(request, name, form, choice, parallel):
    constraint = ToolCalls(TOOLS, choice=choice, parallel=parallel, format=form)
    automaton, rng = constraint.compile(request.getfixturevalue(name)), random.Random(0)
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", closed()) for tool in constraint.tools}
    for slack in (0, 3, 80, 80):
        _, calls = constraint.parse(walked_text(automaton, automaton.min_tokens + slack, rng))
        assert (choice != "auto") <= len(calls) <= (99 if parallel else 1)
        for call in calls:
            assert choice in ("required", "auto", call["name"])
            validator(schemas[call["name"]]).validate(call["arguments"])

    def written(*arguments):
        calls = [json.dumps({"name": "add", "parameters" if form == "llama3" else "arguments": a}) for a in arguments]
        if form == "hermes":
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        return f"[{', '.join(calls)}]" if form == "json" and parallel else "; ".join(calls)

    good = {"a": 1, "b": 2.5}
    assert automaton.accepts(written(good))
    assert constraint.parse(written(good)) == ("", [{"name": "add", "arguments": good}])
    assert automaton.accepts(written(good, good)) == parallel
    assert not automaton.accepts(written({"a": 1}))
    assert automaton.accepts("No tool is needed.") == (choice == "auto")


def test_a_tool_gets_no_undeclared_arguments(tokenizer):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "object"}}}}
    automaton = ToolCalls([tool], format="json").compile(tokenizer)
    assert automaton.accepts('{"name": "f", "arguments": {"a": {"free": 1}}}')
    assert not automaton.accepts('{"name": "f", "arguments": {"b": 1}}')


@pytest.mark.parametrize("seed", range(20))
def test_state_machines_mask_dead_ends(tokenizer, seed):
    rng = random.Random(seed)
    edges = [(rng.randrange(7), rng.randrange(40, 44), rng.randrange(7)) for _ in range(12)] + [(0, 45, 1), (1, 46, 6)]
    automaton = StateMachine(edges, start=0, goals=[6]).compile(tokenizer)

    def can_end(states, room):
        later = {target for source, _, target in edges if source in states}
        return room > 0 and (6 in states or can_end(later, room - 1))

    for budget in (3, 4, 9):
        cursor, states = automaton.start(budget), {0}
        for token in random_walk(automaton, budget, rng):
            expected = {
                label for source, label, to in edges if source in states and can_end({to}, cursor.remaining - 1)
            }
            assert set(cursor.mask.ids) == expected | set(automaton.vocabulary.end_token_ids if 6 in states else ())
            states = {target for source, label, target in edges if source in states and label == token}
            cursor.advance(token)


def test_a_state_machine_over_text(smol):
    moves = {
        "home": {"north ": "hall", "west ": "trap"},
        "hall": {"south ": "home", NUMBER: "out"},
        "trap": {"wait ": "trap"},
    }
    automaton = StateMachine(moves, start="home", goals="out").compile(smol)
    assert automaton.accepts("north south north 12")
    assert automaton.start(99).mask.forced == smol.encode("north")[0]


@pytest.mark.parametrize(
    "constraint",
    [
        JsonSchema(PERSON, exact_length=True),
        JsonSchema({"type": "object"}, exact_length=True),
        JsonSchema({"type": "array", "items": {"type": "string", "maxLength": 5}}, exact_length=True),
        FreeText(exact_length=True),
        ThinkThenAnswer(JsonSchema(PERSON), exact_length=True),
    ],
    ids=lambda constraint: constraint.kind,
)
def test_exact_length_on_a_real_vocabulary(smol, constraint):
    automaton, rng = constraint.compile(smol), random.Random(0)
    for budget in (50, 51, 120):
        tokens = random_walk(automaton, budget, rng)
        assert len(tokens) == budget
        if isinstance(constraint, JsonSchema):
            validator(constraint.schema).validate(strict_loads(automaton.vocabulary.text(tokens)))


def test_exact_length_refuses_a_budget_that_nothing_fills(smol):
    automaton = Regex("([0-9][0-9])+", exact_length=True).compile(smol)
    assert len(random_walk(automaton, 2001, random.Random(0))) == 2001
    with pytest.raises(BudgetError, match="exactly 2000 tokens"):
        automaton.start(2000)


def test_every_constraint_survives_json_and_pickle(tokenizer):
    machine = StateMachine([(0, 40, 1), (1, NUMBER, "end")], 0, ["end"])
    answer = Choice([machine, ToolCalls(TOOLS, choice={"type": "function", "function": {"name": "now"}}), FreeText()])
    constraint = Sequence(
        [Until(":"), ThinkThenAnswer(answer, reserve=3), JsonSchema(PERSON, indent=3)], exact_length=True
    )
    for twin in (Constraint.from_json(constraint.to_json()), pickle.loads(pickle.dumps(constraint))):
        assert twin == constraint
        assert twin.compile(tokenizer) is constraint.compile(tokenizer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Choice("yes"), "takes a list"),
        (lambda: Choice([]), "at least one"),
        (lambda: Choice([1, 2]), "string or a constraint"),
        (lambda: Until(""), "delimiter"),
        (lambda: Sequence([Regex("a", exact_length=True)]), "outermost"),
        (lambda: ToolCalls(TOOLS, choice="missing"), "missing"),
        (lambda: ToolCalls([forecast, forecast]), "same name"),
        (lambda: ToolCalls(forecast), "a list of tools"),
        (lambda: ToolCalls([{"name": "f", "input_schema": PERSON}]), "unknown key 'input_schema'"),
        (lambda: StateMachine({"a": {"x": "b"}}, "a", ["c"]), "'c' is in no transition"),
        (lambda: Constraint.from_json({"type": "regex", "patern": "a"}), "patern"),
        (lambda: Constraint.from_json({"type": "object"}), "type is one of"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ConstraintError, match=message):
        make()
