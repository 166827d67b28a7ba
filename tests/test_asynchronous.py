import asyncio
import gc
import threading
import time
import tracemalloc
from itertools import count

import pytest
import torch
from contract import assert_true_logprobs
from support import tiny_model

from rollout import AsyncRollouts, BudgetError, InputError, ModelError, Regex, RolloutError, RolloutManager, Task
from rollout.rewards.calling import _supervisor


def letters(index, length=None):
    return Task("the answer is", Regex(f"[a-z]{{{length or 3 + index % 5 * 12}}}"), 60, id=index)


def settled(rollouts):
    while rollouts.stats.running:
        time.sleep(0.005)
    return rollouts.stats


@pytest.fixture
def manager(tokenizer):
    return RolloutManager.from_pretrained(
        tiny_model(tokenizer), tokenizer=tokenizer, reward_funcs=lambda completions, **_: list(map(len, completions))
    )


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_each_task_comes_once_fresh_and_with_true_logprobs(manager, tokenizer, bound):
    models, seen = [tiny_model(tokenizer, seed=seed) for seed in range(3)], []
    with AsyncRollouts(manager, map(letters, range(24)), 2, seed=0, max_staleness=bound, max_pending=6) as rollouts:
        while batch := rollouts.take(2):
            for result in batch:
                seen.append(result.index)
                for t in result.group:
                    assert manager.version - t.oldest_version <= bound
                    assert t.reward == len(t.text)
                    assert (manager.trie.get(t.key).versions == t.versions).all()
                    assert_true_logprobs(t, {v: models[v % 3] for v in range(manager.version + 1)}, tokenizer)
            manager.update_weights(models[(manager.version + 1) % 3].state_dict())
    assert sorted(seen) == list(range(24))
    assert rollouts.stats.delivered == 24


def test_a_stale_group_is_counted_and_sampled_again(manager):
    with AsyncRollouts(manager, [letters(0, 10)], 2, seed=0, max_staleness=1) as rollouts:
        settled(rollouts)
        manager.update_weights()
        manager.update_weights()
        (result,) = rollouts
    (first,) = manager.generate([letters(0, 10)], 2, seed=0)
    assert {t.oldest_version for t in result.group} == {2}
    assert {t.text for t in result.group}.isdisjoint(t.text for t in first)
    assert (rollouts.stats.dropped, rollouts.stats.dropped_tokens) == (1, sum(len(t.completion_ids) for t in first))


def test_a_slow_consumer_pauses_sampling(manager):
    numbers = count()
    with AsyncRollouts(manager, (letters(index, 3) for index in numbers), max_pending=5) as rollouts:
        assert settled(rollouts).ready == 5
        assert len(rollouts.take(7)) == 7
        assert settled(rollouts).ready == 5
    assert next(numbers) == 12


def test_training_a_shared_model_in_place_changes_nothing_until_the_update(manager, tokenizer):
    model, models = manager.backend.model, {0: tiny_model(tokenizer), 1: tiny_model(tokenizer, seed=1)}
    with AsyncRollouts(manager, map(letters, range(12)), max_pending=2) as rollouts:
        model.load_state_dict(models[1].state_dict())
        results = rollouts.take(4)
        manager.update_weights()
        results += rollouts
    assert {int(result.group[0].versions[-1]) for result in results} == {0, 1}
    for result in results:
        assert_true_logprobs(result.group[0], models, tokenizer)


def test_refused_tasks_are_delivered_and_failures_raised(manager):
    with AsyncRollouts(manager, [Task("a", Regex("[a-z]{50}"), 2), letters(1)]) as rollouts:
        assert [type(result.error) for result in rollouts] == [BudgetError, type(None)]
    with torch.no_grad():
        manager.backend.model.model.norm.weight.fill_(torch.nan)
    with pytest.raises((ModelError, RolloutError), match="NaN"), AsyncRollouts(manager, [letters(0)]) as rollouts:
        next(rollouts)
    with pytest.raises(RolloutError, match="`with` block"):
        next(AsyncRollouts(manager, [letters(0)]))
    with pytest.raises(InputError, match="max_staleness"):
        AsyncRollouts(manager, [], max_staleness=-1)


def test_leaving_stops_its_threads_and_frees_the_manager(manager):
    def threads():
        """Once the reward calls under way have returned. Each has a thread of its own."""
        _supervisor().submit(asyncio.sleep(0.2)).result()
        for thread in threading.enumerate():
            if thread.name == "reward":
                thread.join(5)
        return threading.active_count()

    manager.generate([letters(0)])
    before = threads()
    with AsyncRollouts(manager, map(letters, count()), 4) as rollouts:
        next(rollouts)
        assert len(manager.generate([letters(0)], 2)[0]) == 2  # an evaluation between steps shares the loop
    assert threads() == before
    assert manager.generate([letters(0)])[0][0].reward == 3


@pytest.mark.slow
def test_memory_is_flat_over_200_updates(manager, tokenizer, monkeypatch):
    monkeypatch.setattr("rollout.text_index.MAX_REMEMBERED", 500)  # so that these hashes are at their cap by step 50
    weights, used = [tiny_model(tokenizer, seed=seed).state_dict() for seed in range(2)], {}
    tasks = (letters(index, 3 + index % 3 * 4) for index in count())
    tracemalloc.start()
    with AsyncRollouts(manager, tasks, 4, seed=0, max_staleness=2, max_pending=8) as rollouts:
        for step in range(1, 201):
            assert all(manager.version - t.oldest_version <= 2 for result in rollouts.take(4) for t in result.group)
            manager.update_weights(weights[step % 2])
            if step in (50, 200):
                settled(rollouts)
                gc.collect()
                used[step] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used[200] - used[50] < 200_000  # under 100 bytes for each of the 2,400 trajectories in between
    assert len(manager.trie) <= 2 * 4 * 4
