"""Advantages, dynamic sampling, PPO on the neutral core, and wandb."""

import json
from dataclasses import replace

import numpy as np
import pytest
import toy
import train_ppo
import wandb
from support import tiny_model

import trainer_hooks.trl
from rollout import InputError, Regex, RewardError, RolloutManager, Task
from trainer_hooks import (
    WandbLogger,
    gae,
    group_advantages,
    policy_logprobs,
    rollout_metrics,
    sample_varied,
    token_rewards,
)

TASKS = [Task(row["prompt"], toy.CONSTRAINT, 20, columns={"digit": row["digit"]}) for row in toy.ROWS]


@pytest.fixture
def group(manager):
    return manager.generate(TASKS[:1], 4, seed=0)[0]


def test_group_advantages(group):
    def scored(*rewards):
        return [replace(t, reward=reward) for t, reward in zip(group, rewards, strict=True)]

    np.testing.assert_allclose(group_advantages(scored(0, 2, 4, None)), [-1, 0, 1, 0], atol=1e-3)
    assert group_advantages(scored(0.1, 0.1, 0.1, None)).tolist() == [0] * 4
    cut = [replace(t, finish_reason="budget" if t.sample == 0 else "stop") for t in scored(1, 1, 1, 1)]
    assert group_advantages(cut, normalize=False, budget_penalty=4).tolist() == [-3, 1, 1, 1]
    with pytest.raises(RewardError, match="no reward"):
        group_advantages(group)


def test_the_reward_lands_on_the_last_token_that_trains(manager):
    ((t,),) = manager.generate([Task("a", Regex("[0-9]+ and no more"), 15)], seed=0)
    t.loss_mask[-1] = 0  # as where a tokenizer has one end token
    t = replace(t, reward=2.0, finish_reason="budget")
    rewards = token_rewards(t, budget_penalty=0.5)
    assert (rewards * t.loss_mask).sum() == rewards.sum() == rewards[np.flatnonzero(t.loss_mask)[-1]] == 1.5


def test_gae_equals_its_definition():
    rewards, values = np.random.default_rng(0).normal(size=(2, 6))
    errors = rewards + 0.9 * np.append(values[1:], 0) - values
    expected = [sum((0.9 * 0.8) ** k * error for k, error in enumerate(errors[t:])) for t in range(6)]
    advantages, returns = gae(rewards, values, gamma=0.9, lam=0.8)
    np.testing.assert_allclose([advantages, returns - values], [expected, expected], atol=1e-5)
    assert [len(array) for array in gae([], [])] == [0, 0]


def test_dynamic_sampling_replaces_flat_groups_within_its_tries(model, tokenizer):
    def reward(completions, flat, **_):
        return [0 if flat[0] else n for n in range(len(completions))]

    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=reward)

    def ids(flats, **options):
        tasks = (Task("a", None, 3, id=n, columns={"flat": flat}) for n, flat in enumerate(flats))
        return [[int(group[0].task_id) for group in part] for part in sample_varied(manager, tasks, 2, 3, 0, **options)]

    assert ids([1, 0, 1, 0, 0]) == [[1, 3], [0, 2]]
    assert ids([1] * 100, max_tries=3) == [[], list(range(6))]
    assert ids([0]) == [[0], []]


def test_a_tiny_model_learns_under_ppo(tokenizer):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer), tokenizer=tokenizer, reward_funcs=toy.reward)
    rewards = [step["rollout/reward"] for step in train_ppo.train(manager, TASKS, steps=40, group_size=8, lr=3e-4)]
    assert rewards[0] < 0.5
    assert np.mean(rewards[-5:]) > 0.7
    assert manager.version == 40


def test_metrics(manager, group):
    manager.update_weights()
    group = [replace(group[0], text="broken", finish_reason="budget", reward=3.0), *group[1:]]
    metrics, length = rollout_metrics(manager, group, seconds=2.0), len(group[0].completion_ids)
    expected = {"reward": 3, "valid": 0.75, "closed_by_budget": 0.25, "staleness": 1, "trie_trajectories": 4}
    expected |= {
        "length_mean": length,
        "tokens_per_second": 2 * length,
        "forced": 1 - group[0].loss_mask.sum() / length,
    }
    assert {name: metrics[f"rollout/{name}"] for name in expected} == pytest.approx(expected)


@pytest.fixture
def wandb_folder(tmp_path, monkeypatch):
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    yield tmp_path
    wandb.finish()
    wandb.teardown()


def logged_tables(folder):
    wandb.finish()
    (run,) = folder.glob("wandb/offline-run-*")
    return [json.loads(path.read_text()) for path in run.glob("files/media/table/rollout/samples*.json")]


def test_wandb_is_off_until_it_is_turned_on(manager, model, tokenizer, group, wandb_folder):
    with pytest.raises(InputError, match="no wandb run"):
        WandbLogger(manager)
    assert not list(wandb_folder.iterdir())
    logger = WandbLogger(manager, project="test")
    logger.log(group, seconds=1.0, logprobs=policy_logprobs(model, tokenizer, group), extra={"loss": 0.5})
    summary = dict(logger.run.summary)
    assert (summary["rollout/valid"], summary["loss"]) == (1, 0.5)
    assert summary["rollout/logprob_gap"] < 1e-4
    (table,) = logged_tables(wandb_folder)
    assert [row[table["columns"].index("completion")] for row in table["data"]] == [t.text for t in group]


def test_trl_evaluates_into_wandb_before_any_training(model_folder, wandb_folder):
    config, data = toy.config("GRPO", wandb_folder / "out", report_to="wandb"), toy.dataset(toy.ROWS)
    trainer_hooks.trl.GRPOTrainer(model_folder, toy.reward, config, data, data, constraint=toy.CONSTRAINT).evaluate()
    assert len(logged_tables(wandb_folder)) == 1


def test_trl_logs_into_the_trainers_own_run(model_folder, wandb_folder):
    config = toy.config("GRPO", wandb_folder / "out", report_to="wandb", max_steps=2)
    trainer_hooks.trl.GRPOTrainer(model_folder, toy.reward, config, toy.dataset(), constraint=toy.CONSTRAINT).train()
    assert wandb.run.summary["train/rollout/valid"] == 1
    tables = logged_tables(wandb_folder)
    assert {row[table["columns"].index("version")] for table in tables for row in table["data"]} == {0, 1}
