import datetime
import enum
import itertools
import json
import random
import socket
from decimal import Decimal
from fractions import Fraction

import pydantic
import pytest
from support import PERSON, closed, strict_loads, validator, walked_text

from rollout import Constraint, ConstraintError, JsonSchema
from rollout.constraints.json.formats import FORMATS

TREE = closed(value={"type": "integer"}, children={"type": "array", "items": {"$ref": "#"}})
SCHEMAS = {
    "recursive": TREE,
    "anything": True,
    "open": {"type": "object", "properties": {"a": {"type": "boolean"}, "name": {"type": "null"}}},
    "map": {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 3, "maxProperties": 5},
    "few keys": {"type": "object", "propertyNames": {"enum": ["a", "b", "c"]}, "minProperties": 3},
    "patterns": {"type": "object", "patternProperties": {"^a": {"type": "string"}, "z$": {"maxLength": 2}}},
    "long string": {"type": "string", "minLength": 300, "maxLength": 2**31},
    "long array": {"type": "array", "items": {"enum": ["é", 1.5, None]}, "minItems": 40, "maxItems": 10**6},
    "set": {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 2},
    "money": {"type": "number", "multipleOf": 0.01, "minimum": 0},
    "tagged": {"oneOf": [closed(kind={"const": k}, size={"type": "number"}) for k in ("circle", "square")]},
    "either key": {"type": "object", "properties": {"a": {}, "b": {}}, "oneOf": [{"required": [k]} for k in "ab"]},
    "constant": {"const": {'a\n"': [1, {"b": "日本"}]}},
}


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("layout", ["default", "compact", "indented"])
def test_walks_on_real_vocabularies_are_valid(real_tokenizer, name, layout):
    automaton, rng = JsonSchema(SCHEMAS[name], layout=layout).compile(real_tokenizer), random.Random(0)
    for slack in (0, 1, 5, 64):
        validator(SCHEMAS[name]).validate(strict_loads(walked_text(automaton, automaton.min_tokens + slack, rng)))


@pytest.mark.parametrize(
    ("options", "dumps"),
    [
        ({}, {}),
        ({"layout": "compact"}, {"separators": (",", ":")}),
        ({"layout": "indented"}, {"indent": 2}),
        ({"indent": 4}, {"indent": 4}),
    ],
)
@pytest.mark.parametrize("schema", [TREE, True])
def test_the_layout_is_that_of_json_dumps_with_the_usual_tokens(real_tokenizer, options, dumps, schema):
    value = {"value": -12, "children": [{"value": 0, "children": []}, {"value": 7, "children": []}]}
    text = json.dumps(value, **dumps)
    automaton = JsonSchema(schema, **options).compile(real_tokenizer)
    assert automaton.accepts(text)
    assert not automaton.accepts(text + " ")
    assert not automaton.accepts(text.replace(":", " :"))
    assert automaton.replay([*automaton.vocabulary.usual_split(text.encode()), real_tokenizer.eos_token_id], 200).done


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (r'"\u00e9\ud83d\ude00"', True),
        ('"é😀"', True),
        (r'"\n\/"', True),
        ('"é"', False),
        ('"abc"', False),
        (r'"\ud83da"', False),
        (r'"\ude00a"', False),
        ('"a\n"', False),
        (r'"a\x"', False),
    ],
)
def test_lengths_count_characters_however_they_are_spelled(tokenizer, text, valid):
    assert JsonSchema({"type": "string", "minLength": 2, "maxLength": 2}).compile(tokenizer).accepts(text) == valid


@pytest.mark.parametrize("items", [{"type": "string"}, {"enum": ["é", "b", "c"]}])
def test_unique_items_can_be_written_in_the_usual_tokens(smol, items):
    automaton = JsonSchema({"items": items, "uniqueItems": True}).compile(smol)
    for order in itertools.permutations(["é", "b", "c"]):
        assert automaton.replay([*smol.encode(json.dumps(order, ensure_ascii=False)), smol.eos_token_id], 30).done
    assert not automaton.accepts('["b", "c", "b"]')


def test_no_key_comes_twice(tokenizer):
    automaton = JsonSchema({"properties": {"a": {"type": "integer"}}}).compile(tokenizer)
    assert automaton.accepts('{"a": 1, "b": {"b": 1, "a": 2}, "bb": 2}')
    for text in ('{"a": 1, "a": 1}', '{"b": 1, "c": 1, "b": 1}', '{"b": 1, "a": "x"}', r'{"a": 1, "\u0061": 1}'):
        assert not automaton.accepts(text)


@pytest.mark.parametrize("seed", range(5))
def test_numeric_bounds_agree_with_exact_arithmetic(tokenizer, seed):
    rng = random.Random(seed)

    def decimal():
        parts = (["", "-"], ["0", "1", "9", "10", "99", "100", "123"], ["", "", ".0", ".05", ".5", ".50", ".99"])
        return "".join(map(rng.choice, parts))

    for _ in range(20):
        low, high = sorted((decimal(), decimal()), key=Decimal)
        step, kind = rng.choice([None, None, 3, 0.25, 2000]), rng.choice(["number", "integer"])
        names = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        schema = {"type": kind, names[0]: json.loads(low), names[1]: json.loads(high)} | (
            {"multipleOf": step} if step else {}
        )
        automaton = JsonSchema({"anyOf": [schema, {"type": "null"}]}).compile(tokenizer)
        for text in [low, high, *(decimal() for _ in range(40))]:
            x, a, b = map(Fraction, (text, low, high))
            valid = a <= x <= b and (x != a or names[0] == "minimum") and (x != b or names[1] == "maximum")
            valid = valid and (not step or x % Fraction(step) == 0) and (kind == "number" or "." not in text)
            if x or "-" not in text:
                assert automaton.accepts(text) == valid, (schema, text)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"exclusiveMaximum": 1}, "0.99999999999999999999"),
        ({"exclusiveMinimum": 0}, "0." + "0" * 400 + "1"),
        ({"maximum": 2**63 - 1}, "9223372036854775806.5"),
        ({"multipleOf": 0.01}, "0.07"),
        ({"not": {"type": "integer"}}, "1.00000000000000000001"),
        (
            {"dependencies": {"a": {"properties": {"b": {}}}}, "properties": {"a": {}}, "unevaluatedProperties": False},
            '{"a": 1, "b": 1}',
        ),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#", "items": {"type": "integer"}, "enum": [[1.0]]},
            "[1.0]",
        ),
        ({"maxProperties": 0, "properties": {"a": {}}, "not": {"type": "object", "additionalProperties": False}}, "{}"),
        ({"pattern": "^a$"}, r'"a\n"'),
        ({"pattern": r"^\d$"}, '"٣"'),
        ({"pattern": r"^\D$"}, '"٣"'),
    ],
)
def test_what_some_validator_would_reject_is_not_generated(tokenizer, schema, text):
    assert not JsonSchema(schema).compile(tokenizer).accepts(text)


EXAMPLES = {
    "date": ("2024-02-29", "2100-02-29"),
    "time": ("23:59:59.5+01:00", "24:00:00Z"),
    "date-time": ("2024-12-31T08:00:00Z", "2024-04-31T08:00:00Z"),
    "duration": ("P1Y2M3DT4H", "PT"),
    "email": ("a.b+c@mail.example", "a..b@mail.example"),
    "hostname": ("www.a-b.example", "-a.example"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "2001::db8::1"),
    "uri": ("https://a.example/x%20y?q=1#top", "/relative"),
    "uri-reference": ("../x?q", "a b"),
    "uri-template": ("/users/{id}{?a,b}", "/users/{id"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    **{f"uuid{n}": (f"123e4567-e89b-{n}2d3-a456-426614174000", "123e4567-e89b-02d3-a456-426614174000") for n in "1345"},
    "json-pointer": ("/a~0b/0", "/a~2"),
    "relative-json-pointer": ("1/a", "/a"),
    "regex": (r"^[a-z]+(\.\d{2})?$", "a(b"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(tokenizer, name):
    schema = {"type": "string", "format": name}
    automaton, rng = JsonSchema(schema).compile(tokenizer), random.Random(0)
    good, bad = EXAMPLES[name.removeprefix("idn-").replace("iri", "uri")]
    assert automaton.accepts(json.dumps(good))
    assert not automaton.accepts(json.dumps(bad))
    for slack in [0, 5, 30] * 15:
        validator(schema).validate(json.loads(walked_text(automaton, automaton.min_tokens + slack, rng)))


def test_an_unknown_format_is_an_annotation(tokenizer):
    assert JsonSchema({"type": "string", "format": "shoe-size"}).compile(tokenizer).accepts('"anything"')


def test_ecmascript_only_syntax(tokenizer):
    automaton = JsonSchema({"pattern": r"^(?<first>\p{Lu})[\p{Ll}-]+$"}).compile(tokenizer)
    assert automaton.accepts('"Émile-x"')
    assert not automaton.accepts('"émile"')
    assert JsonSchema({"pattern": r"^[\w-.]+[^]\u{1F600}$"}).compile(tokenizer).accepts('"a-.\\n😀"')


def test_a_patterns_count_becomes_a_length(tokenizer):
    automaton = JsonSchema({"pattern": r"^(?=.*\d)(?=.*[^\w])[a-z].{7,2000}$"}).compile(tokenizer)
    lengths = [n for n in (7, 8, 2001, 2002) if automaton.accepts(json.dumps("a1!".ljust(n, "x")))]
    assert (lengths, automaton.accepts('"abcdefgh1"')) == ([8, 2001], False)


def test_an_ambiguous_recursive_union_does_not_multiply_its_threads(tokenizer):
    side = {"anyOf": [{"$ref": "#"}, {"type": "integer"}]}
    automaton = JsonSchema({"anyOf": [closed(left=side, op={"const": op}) for op in "+-*/"]}).compile(tokenizer)
    text = '{"left": ' * 40 + "1" + ', "op": "*"}' * 40
    assert automaton.accepts(text)
    assert automaton.replay([*tokenizer.encode(text), 0], 2000).done
    assert len(automaton._machine.threads) < 20_000


def test_references(tokenizer):
    schema = {
        "$id": "https://schemas.example/root",
        "$defs": {
            "a/b": {"$anchor": "small", "maximum": 3},
            "inner": {"$id": "inner", "$defs": {"x": {"type": "integer"}}, "$ref": "#/$defs/x"},
        },
        "allOf": [{"$ref": "#small"}, {"$ref": "inner"}, {"$ref": "#/$defs/a~1b", "minimum": 2}],
    }
    automaton = JsonSchema(schema).compile(tokenizer)
    assert [n for n in ("1", "2", "2.5", "3", "4") if automaton.accepts(n)] == ["2", "3"]


def test_siblings_of_a_reference_are_ignored_up_to_draft_7(tokenizer):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"n": {"type": "integer"}}}
    assert JsonSchema(schema | {"$ref": "#/definitions/n", "maximum": 1}).compile(tokenizer).accepts("5")


def test_a_long_chain_of_definitions(tokenizer):
    links = {
        f"d{i}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{(i + 1) % 1500}"}}} for i in range(1500)
    }
    automaton = JsonSchema({"$defs": links, "$ref": "#/$defs/d0"}, extra_keys=False).compile(tokenizer)
    assert automaton.accepts('{"next": ' * 100 + "{}" + "}" * 100)


def test_a_remote_reference_is_never_fetched(tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(ConstraintError, match=r'"\$ref" at #/items/\$ref.*nothing is fetched'):
            JsonSchema({"items": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a"}}).compile(tokenizer)
        with pytest.raises(BlockingIOError):
            server.accept()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1, max_length=12)
    born: datetime.date
    colour: Colour | None = None
    tags: set[str] = set()
    weights: dict[str, pydantic.PositiveInt] = {}
    friends: list["Pet"] = []


class Open(pydantic.BaseModel, extra="allow"):
    a: int


def test_pydantic_models(smol):
    automaton, rng = JsonSchema(Pet).compile(smol), random.Random(0)
    for slack in (0, 10, 100, 100):
        Pet.model_validate_json(walked_text(automaton, automaton.min_tokens + slack, rng), strict=True)
    assert automaton.accepts('{"name": "a", "born": "2020-01-01", "weights": {"x": 1}}')
    assert not automaton.accepts('{"name": "a", "born": "2020-01-01", "other": 1}')
    assert JsonSchema(Open).compile(smol).accepts('{"a": 1, "other": 1}')


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(a={"type": "text"}), '"type" at #/properties/a/type'),
        (closed(a={"required": True}), '"required" at #/properties/a/required: it must be an array'),
        (closed(**{"a/b": {"pattern": r"(a)\1"}}), '"pattern" at #/properties/a~1b/pattern.*backreference'),
        ({"properties": {"a": 3}}, "#/properties/a must be an object"),
        ({"$ref": "#"}, "refers to itself"),
        ({"$ref": "#/$defs/gone"}, "not in this document"),
        ({"items": {"type": "integer"}, "uniqueItems": True, "minItems": 2}, '"uniqueItems" at #/uniqueItems'),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no output"),
        (closed(a={"$ref": "#"}), "no output"),
        ({"minItems": 10**9}, '"minItems" at #/minItems'),
        ({"type": "string", "minLength": 10**9}, '"minLength" at #/minLength'),
        ({"multipleOf": 1_000_003}, '"multipleOf" at #/multipleOf'),
        ({"dependentRequired": {"a": [1]}}, '"dependentRequired" at'),
        ({"pattern": "(?a)(?u)x"}, '"pattern" at'),
        ({"$id": "a:b", "items": {"$id": "http://["}}, "not a URI"),
        ({"prefixItems": [{"pattern": f"^.{{{900 + n}}}a*b*$"} for n in range(30)]}, "patterns have more than"),
        ({"minimum": float("nan")}, "JSON can hold"),
        (nested(300), "nested more than"),
        ({"description": "x" * 3_000_000}, "more than 2000000 bytes"),
        ("{not json", "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_keyword_and_its_place(tokenizer, schema, message):
    with pytest.raises(ConstraintError, match=message):
        JsonSchema(schema).compile(tokenizer)


def test_a_narrowed_schema_says_so(tokenizer):
    automaton = JsonSchema({"type": "array", "items": {"type": "object"}, "uniqueItems": True}).compile(tokenizer)
    assert automaton.narrowed[0].startswith('"uniqueItems" at #/uniqueItems')
    assert not JsonSchema(PERSON).compile(tokenizer).narrowed


def test_compilation_is_cached_by_value_and_safe_from_later_changes(tokenizer):
    schema = closed(a={"type": "integer"}, b={"type": "null"})
    constraint = JsonSchema(schema)
    assert JsonSchema(json.dumps(schema)).compile(tokenizer) is constraint.compile(tokenizer)
    schema["properties"] = dict(reversed(schema["properties"].items()))
    assert JsonSchema(schema).compile(tokenizer).accepts('{"b": null, "a": 1}')
    assert Constraint.from_json(constraint.to_json()).compile(tokenizer).accepts('{"a": 1, "b": null}')
