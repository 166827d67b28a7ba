"""Look-up by text, against a search through every stored trajectory."""

import random

import numpy as np
import pytest
from served import ASK, reciting, serving

from rollout import InputError, Task, TrajectoryTrie, Vocabulary


def indexed(tokenizer, **options):
    trie = TrajectoryTrie(**options)
    trie.index_text(tokenizer)
    return trie


def add(trie, ids, version=0, prompt=1):
    mask = np.arange(len(ids)) >= prompt
    return trie.insert(ids, -(1 + version + np.arange(len(ids))) * mask, mask, version)


def test_the_longest_recorded_start_comes_back_as_it_was_stored(tokenizer):
    rng, vocabulary, trie = random.Random(0), Vocabulary.from_tokenizer(tokenizer), indexed(tokenizer)
    ids_of = {vocabulary.spelling(i): i for i in range(vocabulary.size)}

    def text():
        return "".join(
            rng.choices(["the", " answer", " name", "日本", "日曜", "<|turn|>", "<|tu"], k=rng.randint(1, 5))
        )

    def split(data):
        ids = []
        while data:
            piece = rng.choice([data[:n] for n in range(1, len(data) + 1) if data[:n] in ids_of])
            ids, data = [*ids, ids_of[piece]], data[len(piece) :]
        return ids

    stored = [ids for ids in (split(text().encode()) for _ in range(150)) if add(trie, ids, prompt=0) >= 0]
    for query in (text() for _ in range(300)):
        found, data = trie.lookup(query), query.encode()
        assert b"".join(map(vocabulary.spelling, found.token_ids)) == data
        if found.matched:
            for ours, whole in zip(found[:4], trie.get(found.key), strict=True):
                assert ours[: found.matched].tolist() == whole[: found.matched].tolist()
        assert not found.logprobs[found.matched :].any()
        assert not found.loss_mask[found.matched :].any()
        assert (found.versions[found.matched :] == -1).all()
        # It reaches at least every border between usual tokens that something stored reaches.
        usual, spelled = tokenizer.encode(query), lambda ids: b"".join(map(vocabulary.spelling, ids))
        starts = {spelled(ids[:n]) for ids in stored for n in range(len(ids) + 1)}
        best = max(len(spelled(usual[:n])) for n in range(len(usual) + 1) if spelled(usual[:n]) in starts)
        assert len(spelled(found.token_ids[: found.matched])) >= best


def test_of_two_tokenizations_the_one_that_goes_further_wins_and_then_the_newer(smol):
    trie = indexed(smol)
    whole, pieces = smol.encode("Say hello"), smol.encode("Say hel") + smol.encode("lo")
    old = add(trie, whole + smol.encode(" there"), 1)
    new = add(trie, pieces, 2)
    found = trie.lookup("Say hello!")
    assert (found.token_ids.tolist(), found.key, found.ambiguous) == (pieces + smol.encode("!"), new, True)
    assert found.versions.tolist() == [-1, 2, 2, -1]
    found = trie.lookup("Say hello there!")
    assert (found.token_ids[:2].tolist(), found.key, found.ambiguous, found.matched) == (whole, old, False, 3)


@pytest.mark.parametrize("how", ["collected", "evicted"])
def test_a_miss_after_collection_shows(real_tokenizer, how):
    trie, ids = indexed(real_tokenizer, max_tokens=12), real_tokenizer.encode("One two three four")
    add(trie, ids)
    add(trie, ids[:2], version=5)
    assert trie.lookup("One two three four five", add_special_tokens=True)[4:] == (len(ids), 0, False, False)
    if how == "collected":
        trie.collect(5)
    else:
        trie.get(1), add(trie, range(100, 110))
    assert trie.lookup("One two three four five", add_special_tokens=True)[4:] == (2, 1, False, True)
    assert not trie.lookup("One two three and four", add_special_tokens=True).lost


def test_a_chat_is_found_whichever_end_token_closed_its_turn(manager, tokenizer):
    chat = [{"role": "user", "content": "über"}]
    (group,) = manager.generate([Task(chat, budget=12)], 8, seed=0)
    assert {t.token_ids[-1] for t in group} == set(manager.vocabulary.end_token_ids)
    for t in group:
        text = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": t.text}], tokenize=False)
        found = manager.trie.lookup(text)
        assert found.token_ids.tolist() == t.token_ids.tolist() + tokenizer.encode("\n")
        assert found.logprobs[:-1].tolist() == t.logprobs.tolist()


def test_a_trie_without_a_tokenizer_says_so():
    with pytest.raises(InputError, match="index_text"):
        TrajectoryTrie().lookup("a")


def test_a_served_turn_is_found_while_it_is_open_and_shows_as_lost_after_its_delivery(tokenizer):
    manager = reciting(tokenizer, "the answer")
    text = tokenizer.apply_chat_template([*ASK, {"role": "assistant", "content": "the answer"}], tokenize=False)
    with serving(manager) as (client, finished):
        response, found = client.say(), manager.trie.lookup(text)
        client.reward(response.id, 1)
    assert found.token_ids[: found.matched].tolist() == finished[0].group[0].token_ids.tolist()
    assert (found.lost, manager.trie.lookup(text).lost) == (False, True)
