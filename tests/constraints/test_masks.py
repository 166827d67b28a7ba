"""Masks against brute force: every token sequence up to the budget, judged by `re` or `jsonschema`."""

import itertools
import random
import re
from functools import cache

import numpy as np
import pytest
from support import closed, strict_loads, validator

from rollout import BudgetError, ConstraintError, JsonSchema, Regex, Vocabulary

PATTERNS = [
    "ab*c",
    "(ab|a)(bc|c)*",
    "a{2,3}b{9,12}",
    "[ab]{3,11}c",
    "[ab]{0,9}[bc]{0,9}a",
    "(abc|ca){2,9}",
    "(a*bb)*c?",
    "(?!.*aa)[abc]{4}",
    "[^a]*aé+",
    ".{2}",
    "é{1,10}a",
    "abcabc|abca|",
    "((ab){0,10}c){1,10}",
    "(a+b*){2,9}c",
    "(a?b?){0,9}c",
    "(ab?|b){3,10}",
]
TREE = {"anyOf": [{"const": 1}, {"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 2}]}
SCHEMAS = [
    ({"type": "string", "minLength": 2, "maxLength": 3}, ['"', "a", "b", '"a', 'a"', "aa"]),
    (
        {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 3)]},
        ["[", "]", ",", "[[", "]]", "],["],
    ),
    (TREE, ["[", "]", "1", ",", "[[", "]]", "1]", ",[", "],"]),
    (
        {"type": "array", "items": {"type": "string", "maxLength": 1}, "minItems": 2},
        ["[", "]", '"', ",", "a", '["', '"]', '","'],
    ),
    (
        {"type": "array", "items": {"type": "integer", "minimum": 5, "maximum": 200}},
        ["[", "]", ",", "1", "11", ",1", "1]"],
    ),
    (closed(a={"type": "string"}), ['{"', "a", '"', ":", "}", '":"', '"}', 'a":']),
    ({"type": "object", "additionalProperties": {"const": 1}}, ['{"', "a", '":1', ',"', "}", '":1}', '":', "1"]),
    (
        {"type": "object", "properties": {"a": False, "": False}, "required": []},
        ['{"', "a", "aa", '":1', "}", 'a":1}', '":1}', "{"],
    ),
    ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ['["', "a", '"', ',"', "]", '"]', 'a"']),
]


def make_vocabulary(pieces, rng, extra, encode=None):
    alphabet = sorted(set(b"".join(pieces)))
    pieces = pieces + [bytes(rng.choices(alphabet, k=rng.randint(2, 4))) for _ in range(extra)]
    return Vocabulary([b"", *pieces, b"", b""], end_token_ids=[0, len(pieces) + 2], encode=encode)


def completions(vocabulary, budget, is_valid):
    ordinary = [i for i, token in enumerate(vocabulary.tokens) if token]

    @cache
    def judge(data):
        try:
            return is_valid(data.decode())
        except ValueError:
            return False

    return [
        (*tokens, end)
        for length in range(budget)
        for tokens in itertools.product(ordinary, repeat=length)
        if judge(b"".join([vocabulary.tokens[token] for token in tokens]))
        for end in vocabulary.end_token_ids
    ]


def assert_masks_are(cursor, endings):
    """The mask is the set of first tokens of the endings, and so on down."""
    by_first = {}
    for first, *rest in filter(None, endings):
        by_first.setdefault(first, []).append(rest)
    assert set(np.flatnonzero(cursor.allowed())) == set(by_first)
    assert cursor.done == (not by_first)
    for token, rests in by_first.items():
        child = cursor.copy()
        child.advance(token)
        assert_masks_are(child, rests)


def check(make, vocabulary, most, is_valid, exact=True):
    valid = completions(vocabulary, most, is_valid)
    try:
        automaton = make().compile(vocabulary)
    except ConstraintError:
        assert not valid
        return
    assert automaton.min_tokens == min(map(len, valid)) if valid else automaton.min_tokens > most
    for budget in range(1, most + 1):
        cases = [(automaton, [tokens for tokens in valid if len(tokens) <= budget])]
        if exact:
            cases.append((make(exact_length=True).compile(vocabulary), [t for t in valid if len(t) == budget]))
        for compiled, endings in cases:
            if endings:
                assert_masks_are(compiled.start(budget), endings)
            else:
                with pytest.raises(BudgetError):
                    compiled.start(budget)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("seed", range(4))
def test_regex_masks_equal_brute_force(pattern, seed):
    rng = random.Random(f"{pattern}{seed}")
    singles = [b"a", b"b", b"c"] + [b"\xc3", b"\xa9", "é".encode(), b"\xa9a"] * any(c in pattern for c in "é.")
    vocabulary = make_vocabulary(rng.sample(singles, len(singles) - seed % 2), rng, extra=9 - len(singles))
    check(lambda **options: Regex(pattern, **options), vocabulary, 5, lambda text: bool(re.fullmatch(pattern, text)))


@pytest.mark.parametrize(("schema", "pieces"), SCHEMAS)
@pytest.mark.parametrize("seed", range(2))
def test_schema_masks_equal_brute_force(schema, pieces, seed):
    vocabulary = make_vocabulary([piece.encode() for piece in pieces], random.Random(f"{pieces}"), extra=seed)
    judge = validator(schema)
    distinct = schema.get("uniqueItems") or (schema.get("type") == "object" and schema.get("additionalProperties", 1))
    check(
        lambda **options: JsonSchema(schema, layout="compact", **options),
        vocabulary,
        7 if len(pieces) + seed <= 8 else 6,
        lambda text: judge.is_valid(strict_loads(text)),
        exact=not distinct,
    )


@pytest.mark.parametrize("pattern", ["abcab[ab]*cabc", "(abca|bcab)+c?", "abc|abcabcab", "[abc]{0,2}aabbcc[abc]"])
@pytest.mark.parametrize("seed", range(6))
def test_distances_are_exact_under_the_rule_for_fixed_text(pattern, seed):
    """With a usual split, the budget still masks just the tokens after which the loose masks have no ending."""

    def encode(text):  # greedy from the right, which is often not the shortest split
        data, ids = text.encode(), []
        while data:
            ids.insert(0, max((i for i, t in enumerate(vocabulary.tokens) if t and data.endswith(t)), key=lambda i: i))
            data = data[: -len(vocabulary.tokens[ids[0]])]
        return ids

    vocabulary = make_vocabulary([b"a", b"b", b"c"], random.Random(seed), extra=12, encode=encode)
    automaton = Regex(pattern).compile(vocabulary)

    def endings(cursor, room):
        if cursor.done:
            return [()]
        found = []
        for token in cursor.mask.ids.tolist() if room else ():
            child = cursor.copy()
            child.advance(token)
            found += [(token, *rest) for rest in endings(child, room - 1)]
        return found

    assert not endings(automaton.start(1000), automaton.min_tokens - 1)
    for budget in (automaton.min_tokens, automaton.min_tokens + 1):
        expected = endings(automaton.start(1000), budget)
        assert all(re.fullmatch(pattern, vocabulary.text(tokens)) for tokens in expected)
        assert_masks_are(automaton.start(budget), expected)
