import itertools
import random
import re

import pytest
from support import walked_text

from rollout import ConstraintError, Regex

ATOMS = ["a", "b", "ab", "é", "K", r"\n", " ", ".", "[ab]", "[^a]", r"\w", r"\W", r"\d", r"\s", r"[^\W\d]", "[é-日]"]
ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B", "(?<=a)", "(?<!b)", r"(?<![ab]\w)"]
CHARACTERS = "abé\n \u212a٣日"


def random_pattern(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(ANCHORS if rng.random() < 0.1 else ATOMS)
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "*?", "{2}", "{1,3}", "{0,12}", "{2,}"])
    forms = [f"{left}{right}"] * 3 + [f"(?:{left}|{right})"] * 2 + [f"(?:{left}){count}"] * 3
    return rng.choice([*forms, f"(?{rng.choice('=!')}{left}){right}", f"(?{rng.choice('imsa')}:{left}){right}"])


@pytest.mark.parametrize("seed", range(10))
def test_generated_patterns_agree_with_re(tokenizer, seed):
    rng = random.Random(seed)
    short = ["".join(text) for length in range(3) for text in itertools.product(CHARACTERS, repeat=length)]
    for _ in range(30):
        pattern = random_pattern(rng)
        texts = short + ["".join(rng.choices(CHARACTERS[: rng.randint(2, 8)], k=rng.randint(3, 6))) for _ in range(60)]
        try:
            automaton = Regex(pattern).compile(tokenizer)
        except ConstraintError as error:
            assert "no output" in str(error)
            assert not any(re.fullmatch(pattern, text) for text in texts), pattern
            continue
        for text in texts:
            assert automaton.accepts(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
        for slack in (0, 1, 6):
            assert re.fullmatch(pattern, walked_text(automaton, automaton.min_tokens + slack, rng)), pattern


@pytest.mark.parametrize(
    "pattern",
    [
        "yes|yesterday",
        r"[^#]*#### -?[0-9]{1,9}",
        r"(Step \d: [^\n]{1,200}\n){2,5}Done",
        r"\w{3,30}@\w+\.(com|org)",
        "[😀-🙏]{3}龘",
        r"(?i)straße \d{4}-\d{2}",
        r"(a|b)*a(a|b){20}",
        r"(?s).{5000,}",
        r"([a-z]+ *){1,100}",
        r"(a?b?){0,1000000}c",
    ],
)
def test_walks_on_real_vocabularies_match(real_tokenizer, pattern):
    automaton, rng = Regex(pattern).compile(real_tokenizer), random.Random(0)
    for slack in (0, 1, 30):
        assert re.fullmatch(pattern, walked_text(automaton, automaton.min_tokens + slack, rng))


def test_a_compiled_pattern_keeps_its_flags(tokenizer):
    assert Regex(re.compile("a.b", re.I | re.S)).compile(tokenizer).accepts("A\nB")


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", "backreference"),
        (r"(a)?(?(1)b|c)", "conditional"),
        (r"(?>a*)a", "atomic"),
        (r"a*+", "possessive"),
        (r"(ab){1000000000}", "at most 10000 times"),
        (r"(?<=a(?=b))b", "inside a look-behind"),
        (r"(?<=a+)b", "fixed-width"),
        (r"a(", "not a valid regular expression"),
        (r"(?=a)(a|b)*a(a|b){20}", "automaton"),
        ("(" * 5000 + ")" * 5000, "nested too deeply"),
        ("a" * 200_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_their_cause(tokenizer, pattern, reason):
    with pytest.raises(ConstraintError, match=reason):
        Regex(pattern).compile(tokenizer)
