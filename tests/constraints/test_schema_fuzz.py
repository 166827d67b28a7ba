"""Generated schemas against `jsonschema`."""

import json
import random

import pytest
from support import strict_loads, validator, walked_text

from rollout import ConstraintError, JsonSchema

KEYS = ["a", "b", "ab", "x1"]
SCALARS = [None, True, False, 0, 1, 2, -3, 6, 12, 100, 0.5, 2.5, -1.25, 0.1, "", "a", "ab", "b1", "é\n", "aaaa"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
DRAFTS = [f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 6, 7)] + [
    f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")
]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.6:
        return rng.choice(SCALARS)
    if kind < 0.8:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}


def random_schema(rng, draft, depth, inside=False, exact=False):
    """With `exact`, only keywords for which every valid instance is promised to be accepted."""

    def child():
        return random_schema(rng, draft, depth - 1, True, exact)

    def same():
        return random_schema(rng, draft, depth - 1, inside, exact)

    def number():
        return rng.choice([-3, 0, 1, 2, 2.5, 0.1, 12, 100])

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2)]),
        "enum": lambda: rng.sample(SCALARS, 4),
        "minimum": number,
        "maximum": number,
        "multipleOf": lambda: rng.choice([2, 3, 0.5, 1000]),
        "pattern": lambda: rng.choice(["^a", "b", "^[a-z]{1,3}$", "[0-9]$"]),
        **{f"{end}{size}": lambda: rng.randrange(3) for end in ("min", "max") for size in ("Length", "Items")},
        "maxProperties": lambda: rng.randrange(3),
        "minProperties": lambda: rng.randrange(2 if exact else 4),
    }
    if draft >= 1:
        makers |= {"exclusiveMinimum": number, "exclusiveMaximum": number, "const": lambda: rng.choice(SCALARS)}
    if depth:
        makers |= {
            "anyOf": lambda: [same(), same()],
            "allOf": lambda: [same(), same()],
            "items": child,
            "prefixItems" if draft == 4 else "additionalItems": lambda: [child(), child()] if draft == 4 else child(),
            "additionalProperties": lambda: rng.choice([False, child()]),
            "patternProperties": lambda: {rng.choice(["^a", "b", "[0-9]"]): child()},
        }
        if draft >= 1:
            makers |= {"contains": child, "propertyNames": lambda: {"maxLength": 1}}
    if depth and not exact:
        makers |= {
            "oneOf": lambda: [same() for _ in range(rng.randint(2, 3))],
            "not": same,
            "if": same,
            "then": same,
            "else": same,
            "properties": lambda: {key: child() for key in rng.sample(KEYS, 2)},
            "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
            "dependencies": lambda: {rng.choice(KEYS): rng.choice([["b"], same()])},
            "dependentRequired": lambda: {"a": ["ab"]},
            "dependentSchemas": lambda: {"b": same()},
            "uniqueItems": lambda: True,
            "maxContains": lambda: 1,
            "minContains": lambda: rng.randrange(3),
            "unevaluatedProperties": lambda: rng.choice([False, child()]),
            "unevaluatedItems": lambda: False if draft == 4 else {},
            "enum": lambda: [random_value(rng) for _ in range(4)],
            "format": lambda: rng.choice(["date", "ipv4"]),
        }
    if inside and rng.random() < 0.08:
        return {"$ref": "#"}
    weights = [4 if name in ("type", "properties", "required", "oneOf", "not") else 1 for name in makers]
    schema = {name: makers[name]() for name in rng.choices(list(makers), weights, k=rng.randint(1, 4))}
    if "if" in schema:
        schema |= {"then": same(), "else": same()}
    if "additionalItems" in schema:
        schema["items"] = [child()]
    return schema


def fuzz(tokenizer, seed, exact):
    rng = random.Random(seed)
    draft = rng.randrange(len(DRAFTS))
    schema = {"$schema": DRAFTS[draft], **random_schema(rng, draft, rng.randint(1, 3), exact=exact)}
    judge, values = validator(schema), SCALARS + [random_value(rng) for _ in range(40)]
    try:
        automaton = JsonSchema(schema).compile(tokenizer)
    except ConstraintError as error:
        assert "no output" in str(error) or (not exact and "uniqueItems" in str(error)), schema
        assert not (exact and any(map(judge.is_valid, values))), schema
        return
    for value in values:
        accepted = automaton.accepts(json.dumps(value, ensure_ascii=False))
        assert accepted == judge.is_valid(value) if exact else not accepted or judge.is_valid(value), (schema, value)
    for slack in (0, 1, 3, 8, 8, 25, 25):
        text = walked_text(automaton, automaton.min_tokens + slack, rng)
        assert judge.is_valid(strict_loads(text)), (schema, text)


@pytest.mark.parametrize("block", range(8))
def test_nothing_invalid_is_accepted_or_generated(tokenizer, block):
    for seed in range(50 * block, 50 * block + 50):
        fuzz(tokenizer, seed, exact=False)


@pytest.mark.parametrize("block", range(4))
def test_exactly_the_valid_instances_are_accepted(tokenizer, block):
    for seed in range(50 * block, 50 * block + 50):
        fuzz(tokenizer, seed, exact=True)
