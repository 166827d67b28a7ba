"""The passes over a whole vocabulary, against one token at a time."""

import random

import pytest

from rollout.constraints.engine.lexemes import Scanner
from rollout.constraints.engine.tails import TailTable
from rollout.constraints.languages.determinise import determinise
from rollout.constraints.languages.spelling import Spelling, spell
from rollout.constraints.languages.syntax import parse
from rollout.constraints.terms import UNBOUNDED, Lexeme

RNG = random.Random(0)
TOKENS = [bytes(RNG.choices(b'aabbc"\xc3\xa9', k=RNG.randint(1, 6))) for _ in range(400)]
TOKENS += [b"a" * size + ending for size in range(20) for ending in (b"", b"b")]
SUFFIXES = sorted({token[at:] for token in TOKENS for at in range(len(token) + 1)})


def test_suffix_ids_are_in_sorted_order():
    table = TailTable(TOKENS)
    expected = [SUFFIXES.index(token[at:]) for token in table.sorted_tokens for at in range(len(token) + 1)]
    assert table.suffix_ids.tolist() == expected


@pytest.mark.parametrize("pattern", [".*a.{6}", "[abé]{0,150}c?", "(.*(abc|cab|éa)){2}.*", "a"])
@pytest.mark.parametrize("spelling", [Spelling.UTF8, Spelling.JSON_CANONICAL])
@pytest.mark.parametrize("most", [UNBOUNDED, 1000])
def test_graph_holds_each_move_of_each_state_once(pattern, spelling, most):
    follow = frozenset(b'ab"')
    lexeme = Lexeme(spell(determinise(parse(pattern)), spelling, follow), 0, most)
    (offsets, *_), moves = Scanner(TailTable(TOKENS)).graph(lexeme)
    states, exits = len(lexeme.dfa.table), [b"", *(SUFFIXES[suffix] for suffix in moves.suffixes)]
    targets = [target if target < states else exits[target - states] for target in moves.targets.tolist()]
    found = list(zip(targets, moves.counts.tolist(), strict=True))

    def token_moves(state, token):
        dfa, count = lexeme.dfa, 0
        for end, byte in enumerate(token, 1):
            if (state := dfa.table[state, dfa.columns[byte]]) < 0:
                return
            count += dfa.whole[state] * lexeme.counted
            if dfa.accepting[state] and follow >= set(token[end : end + 1]):
                yield token[end:], count
        if dfa.continues[state]:
            yield state, count

    for state in range(0, states, 3):
        expected = {move for token in filter(None, TOKENS) for move in token_moves(state, token)}
        own = found[offsets[state] : offsets[state + 1]]
        assert len(own) == len(expected)
        assert set(own) == expected
