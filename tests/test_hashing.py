import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from rollout.hashing import buckets, is_held_out, stable_hash, uniforms

IDS = [f"task-{i}" for i in range(3000)]


def test_values_are_pinned():
    """A change here moves users' seeds, routes and held-out splits."""
    assert stable_hash("über", 7) == 4548732352453184583
    assert [buckets(name, 16, 3) for name in ("task-0", "task-1", "日本", "")] == [
        [2, 3, 8],
        [11, 4, 13],
        [8, 11, 3],
        [10, 11, 3],
    ]
    assert [i for i in range(40) if is_held_out(i, 0.2)] == [7, 14, 16, 18, 22, 24, 28, 34]


def test_another_process_finds_the_same_buckets():
    code = "import runpy, sys; print([runpy.run_path(sys.argv[1])['buckets'](n, 1000) for n in 'abc'])"
    command = [sys.executable, "-c", code, buckets.__code__.co_filename]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "123"}, text=True)
    assert printed.strip() == str([buckets(name, 1000) for name in "abc"])


@pytest.mark.parametrize(("count", "choices"), [(1, 2), (2, 2), (5, 3), (4, 9)])
def test_candidates_differ_and_more_choices_keep_the_first(count, choices):
    for name in IDS[:50]:
        found = buckets(name, count, choices)
        assert len(set(found) & set(range(count))) == len(found) == min(count, choices)
        assert found[:1] == buckets(name, count, 1)


def test_all_pairs_of_candidates_are_equally_likely():
    pairs = Counter(tuple(buckets(name, 5)) for name in IDS)
    assert len(pairs) == 20
    assert chisquare(list(pairs.values())).pvalue > 0.01


def test_held_out_sets_have_their_share_nest_and_depend_on_the_seed():
    def held(share, seed=0):
        return {name for name in IDS if is_held_out(name, share, seed)}

    assert set() == held(0) < held(0.1) < held(0.3) < held(1) == set(IDS)
    assert len(held(0.3)) == pytest.approx(900, abs=75)
    assert len(held(0.3) & held(0.3, seed=1)) == pytest.approx(270, abs=50)
    assert all(is_held_out(i, 0.5) == is_held_out(str(i), 0.5) for i in range(50))


def test_uniforms_follow_splitmix64():
    reference = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # its first outputs from seed 0
    drawn = uniforms(np.zeros(3, np.uint64), np.arange(3, dtype=np.uint64))
    assert drawn.tolist() == [(value >> 11) / 2**53 for value in reference]
