import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollout import InputError, TrajectoryTrie, TrieFullError


def put(trie, ids, version=0, prompt=1, value=-1.0, **options):
    mask = [0] * prompt + [1] * (len(ids) - prompt)
    return trie.insert(ids, [value * m for m in mask], mask, version, **options)


def test_two_tokenizations_of_one_text_stay_apart(smol):
    trie = TrajectoryTrie()
    splits = [[1, *smol.encode("hello")], [1, *smol.encode("hel"), *smol.encode("lo")]]
    assert [trie.get(key).token_ids.tolist() for key in [put(trie, ids) for ids in splits]] == splits


def test_the_same_answer_keeps_each_versions_logprobs():
    trie = TrajectoryTrie(keep_versions=10)
    keys = [put(trie, [1, 2, 3], version, value=-version) for version in (1, 9)]
    assert [trie.get(key).logprobs.tolist() for key in keys] == [[0, -1, -1], [0, -9, -9]]
    assert [trie.get(key).versions.tolist() for key in keys] == [[-1, 1, 1], [-1, 9, 9]]
    assert trie.stats().tokens == 3


@pytest.mark.parametrize("prompts", [(1, 3), (3, 1)])
def test_tokens_are_trainable_by_their_own_role(prompts):
    trie = TrajectoryTrie()
    keys = [put(trie, [1, 2, 3, 4], prompt=prompt) for prompt in prompts]
    assert [trie.get(key).loss_mask.tolist() for key in keys] == [[0] * n + [1] * (4 - n) for n in prompts]


def test_collecting_a_stale_parent_spares_its_fresh_child():
    trie = TrajectoryTrie(keep_versions=2)
    parent, edge, child = put(trie, [1, 2], 3), put(trie, [1, 7], 4), put(trie, [1, 2, 3], 5)
    assert trie.collect(current_version=5) == 1
    assert trie.keys() == [edge, child]
    assert trie.get(child).token_ids.tolist() == [1, 2, 3]
    with pytest.raises(KeyError, match="collected"):
        trie.get(parent)


def test_prompts_are_collected_too():
    trie = TrajectoryTrie()
    put(trie, [1, 2, 3, 4], prompt=3)
    put(trie, [5, 6], prompt=2)
    trie.collect(2)
    assert (trie.stats().tokens, trie.stats().nodes, trie.match([1, 2])) == (0, 0, (0, None))


def test_a_trajectory_is_as_old_as_its_oldest_token():
    trie = TrajectoryTrie(keep_versions=2)
    key = trie.insert([1, 2, 3, 4], [0, -1, 0, -2], [0, 1, 0, 1], [-1, 3, -1, 4])
    assert trie.get(key).versions.tolist() == [-1, 3, -1, 4]
    assert trie.stats().tokens_by_version == {3: 1, 4: 1}
    assert (trie.collect(4), trie.collect(5)) == (0, 1)


def test_pins_hold_against_collection_eviction_and_removal():
    trie = TrajectoryTrie(max_tokens=6)
    key = put(trie, [1, 2, 3])
    with trie.pinned(key), trie.pinned(key):
        others = [put(trie, [n, n, n], 9) for n in (4, 5)]
        trie.collect(9)
        with pytest.raises(InputError, match="pinned"):
            trie.remove(key)
        with pytest.raises(TrieFullError, match="max_tokens=6"):
            put(trie, [6, 6, 6, 6])
        assert trie.keys() == [key, others[1]]
    assert trie.collect(9) == 1


def test_an_evicted_trajectory_is_an_error_not_a_guess():
    trie = TrajectoryTrie(max_tokens=6)
    first, second = put(trie, [1, 2, 3]), put(trie, [4, 5, 6])
    trie.get(first)
    put(trie, [7, 8, 9])
    assert trie.match([4, 5, 6]) == (0, None)
    with pytest.raises(KeyError):
        trie.get(second)


def test_copies_of_one_answer_cannot_grow_without_bound():
    trie = TrajectoryTrie(max_tokens=100)
    for _ in range(1000):
        put(trie, list(range(51)))
    assert len(trie) == 32


def test_a_deep_tree_needs_no_recursion():
    trie = TrajectoryTrie()
    keys = [trie.insert(np.arange(n), np.zeros(n), np.ones(n), 0) for n in range(1, 2001)]
    assert trie.get(keys[-1]).token_ids.tolist() == list(range(2000))
    assert trie.dump(max_lines=5000).count("\n") == 1999
    assert trie.collect(5) == 2000


def test_a_lookup_reads_one_child_of_a_wide_node():
    class Counted(bytes):
        reads = 0

        def startswith(self, *args):
            Counted.reads += 1
            return super().startswith(*args)

    trie = TrajectoryTrie()
    for n in range(5000):
        put(trie, [1, n])
    assert trie._tree.find(Counted(np.array([1, 4321], np.int32).tobytes()))[2] == 8
    assert Counted.reads == 2


def test_stored_arrays_are_copies():
    trie, ids, logprobs = TrajectoryTrie(), np.array([1, 2], np.int32), np.array([-1, -2], np.float32)
    key = trie.insert(ids, logprobs, [1, 1], 0)
    for array in (ids, logprobs, *trie.get(key)):
        array[:] = 0
    assert [array.tolist() for array in trie.get(key)] == [[1, 2], [-1, -2], [1, 1], [0, 0]]


def test_statistics_and_dump():
    trie = TrajectoryTrie()
    put(trie, [1, 2, 3, 4], 0, prompt=2)
    put(trie, [1, 2, 5, 6], 1, prompt=2, pin=True)
    stats = trie.stats()
    assert (stats.tokens, stats.sharing, stats.hit_rate, stats.tokens_by_version) == (6, 8 / 6, 2 / 8, {0: 2, 1: 2})
    assert trie.dump().splitlines() == [
        "[1, 2] (2 tokens)",
        "  [3, 4] (2 tokens) <- #0 v0",
        "  [5, 6] (2 tokens) <- #1 v1 pinned",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ([], [], [], 0),
        ([1, 2], [0], [0, 1], 0),
        ([1.5], [0], [1], 0),
        ([-1], [0], [1], 0),
        ([2**31], [0], [1], 0),
        ([1], [np.nan], [1], 0),
        ([1], [0], [0.5], 0),
        ([1], [0], [1], -1),
        ([1], [0], [1], 1.0),
        ([1, 2], [0, 0], [1, 1], [-1, 0]),
    ],
)
def test_bad_input_is_refused(arguments):
    with pytest.raises(InputError):
        TrajectoryTrie().insert(*arguments)


def prefixes(sequences):
    return {tuple(ids[:n]) for ids in sequences for n in range(1, len(ids) + 1)}


@pytest.mark.parametrize("seed", range(10))
def test_random_operations_agree_with_a_dictionary(seed):
    rng, trie = random.Random(seed), TrajectoryTrie(keep_versions=3, max_tokens=40)
    model, pins = OrderedDict(), set()
    for step in range(400):
        ids, action, key = rng.choices([0, 1, 256], k=rng.randint(1, 9)), rng.random(), rng.choice([*model, None])
        if action < 0.55 or key is None:
            row = (ids, [-float(rng.randrange(3)) for _ in ids], [rng.randrange(2) for _ in ids], step // 20)
            if len(prefixes([ids, *(model[k][0] for k in pins)])) > 40:
                with pytest.raises(TrieFullError):
                    trie.insert(*row)
                continue
            model[trie.insert(*row)] = row
            while len(prefixes(row[0] for row in model.values())) > 40:
                del model[next(k for k in model if k not in pins)]
        elif action < 0.7:
            (trie.unpin if key in pins else trie.pin)(key)
            pins ^= {key}
            model.move_to_end(key)
        elif action < 0.8:
            assert [array.tolist() for array in trie.get(key)[:3]] == list(model[key][:3])
            model.move_to_end(key)
        elif action < 0.9:
            length, found = trie.match(ids)
            assert length == len(prefixes([ids]) & prefixes(row[0] for row in model.values()))
            if length:
                assert model[found][0][:length] == ids[:length]
                model.move_to_end(found)
        elif action < 0.95 and key not in pins:
            trie.remove(key)
            del model[key]
        else:
            trie.collect(step // 20)
            model = OrderedDict((k, row) for k, row in model.items() if k in pins or row[3] > step // 20 - 3)
        assert trie.keys() == sorted(model)
        assert trie.stats().tokens == len(prefixes(row[0] for row in model.values()))
        assert trie.stats().nodes <= 2 * len(model)


def test_threads():
    trie = TrajectoryTrie(max_tokens=300)

    def work(seed):
        rng = random.Random(seed)
        for step in range(1000):
            ids = rng.choices(range(3), k=12)
            key = put(trie, ids, step, value=-seed, pin=True)
            trie.collect(step)
            assert trie.get(key).token_ids.tolist() == ids
            assert trie.get(key).logprobs[-1] == -seed
            trie.unpin(key)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    trie.collect(10**6)
    assert (len(trie), trie.stats().tokens, trie.stats().nodes) == (0, 0, 0)
