import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import episode, group
from scipy import stats

from rollout import InputError, Regex, RolloutManager, Task, is_held_out
from rollout.agents import Agent, ToolEnvironment
from rollout.cli import main
from rollout.evaluation import Tally, evaluate


@pytest.fixture(scope="module")
def scores(tokenizer):
    template = group(tokenizer, [0, 1] * 4)
    binary = [[replace(t, reward=reward) for reward in (0, 1)] for t in template.group]

    def of(table, **options):
        tally = Tally(**options)
        for rewards in table:
            if set(rewards) <= {0, 1}:
                tally.add(replace(template, group=[binary[i][int(reward)] for i, reward in enumerate(rewards)]))
            else:
                tally.add(group(tokenizer, rewards))
        return tally.evaluation()

    return of


def test_pass_at_k_is_the_mean_over_all_subsets(scores):
    table = (np.random.default_rng(0).random((9, 6)) < np.linspace(0, 1, 9)[:, None] ** 2).tolist()
    expected = {k: np.mean([any(picks) for row in table for picks in combinations(row, k)]) for k in (1, 2, 4, 6)}
    assert scores(table).pass_at == pytest.approx(expected)
    assert scores([[0.6, 0.4]], k=[1], pass_reward=0.5).pass_at == {1: 0.5}


def test_the_interval_is_students_over_prompts(scores):
    table = np.random.default_rng(0).normal(size=(7, 3))
    assert scores(table.tolist()).interval == pytest.approx(
        tuple(stats.ttest_1samp(table.mean(1), 0).confidence_interval())
    )
    assert scores([[0.2, 0.4]]).interval is None


def test_copies_of_a_sample_do_not_narrow_the_interval(scores):
    once = [[1]] * 60 + [[0]] * 140
    wilson = tuple(stats.binomtest(60, 200).proportion_ci(method="wilson"))
    assert scores(once).interval == pytest.approx(wilson, abs=1e-3)
    assert scores([row * 8 for row in once]).interval == pytest.approx(wilson, abs=1e-3)
    assert scores([[0] * 8] * 20).interval == pytest.approx((0, 0.18), abs=0.01)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.1, 2)])
def test_the_interval_covers_the_true_mean_when_prompts_differ(scores, a, b):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        low, high = scores((rng.random((25, 8)) < rng.beta(a, b, (25, 1))).tolist()).interval
        covered += low <= a / (a + b) <= high
    assert covered >= 180


def test_failures_are_counted_and_enter_no_score(scores):
    found = scores([[1, "failed"], ["failed", "failed"], [None, 0.5], [0, 0]])
    assert (found.reward, found.failed_rewards, found.unscored, found.samples) == (0.5, 3, 1, 8)
    assert found.pass_at == pytest.approx({1: 1 / 3, 2: 0})
    assert scores([["failed"]]).reward is None


def test_an_episode_counts_once(tokenizer):
    forks = [episode(tokenizer, ["a"], 1.0)] * 3
    tally = Tally()
    tally.add(replace(group(tokenizer, []), group=[*forks, replace(forks[0], sample=1, reward=0.0)]))
    assert (tally.evaluation().samples, tally.evaluation().reward) == (2, 0.5)


def test_evaluate_scores_what_generate_samples_and_changes_nothing(model, tokenizer):
    def odd(completions, **_):
        return [int(text) % 2 for text in completions]

    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=odd)
    tasks = [Task(f"value {i}", Regex("[0-9]"), 4) for i in range(6)]
    rewards = [[t.reward for t in group] for group in manager.generate(tasks, 4, seed=0)]
    before = (manager.trie.stats(), manager.version, torch.get_rng_state().tolist())
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    found = evaluate(manager, [*tasks, Task("a", Regex("[0-9]"), 1, "tight")], 4)
    assert (found.reward, found.pass_at[4]) == pytest.approx((np.mean(rewards), np.mean(np.max(rewards, 1))))
    assert (found.prompts, found.refused_prompts, list(found.causes)) == (7, 1, ["tight"])
    assert found.metrics()["eval/rewards/odd"] == found.metrics()["eval/reward"] == pytest.approx(found.pass_at[1])
    assert before == (manager.trie.stats(), manager.version, torch.get_rng_state().tolist())
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    with pytest.raises(InputError, match="pass@5"):
        evaluate(manager, tasks, 4, k=[5])


def test_an_agent_is_evaluated_by_its_episodes(model, tokenizer):
    def ping() -> str:
        """Answers."""
        return "pong"

    manager = RolloutManager.from_pretrained(
        model, tokenizer=tokenizer, reward_funcs=lambda prompts, **_: [1] * len(prompts)
    )
    found = evaluate(Agent(manager, ToolEnvironment([ping])), [Task("a", Regex("[0-9]"), 90)], 2)
    assert (found.samples, found.reward, len(manager.trie)) == (2, 1, 0)


def test_the_command_scores_the_held_out_prompts(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("scores.py").write_text("def given(score, **_):\n    return score\n")
    held = [i for i in range(20) if is_held_out(i, 0.4)]
    rows = [{"id": i, "prompt": "a", "score": float(i in held[1:3])} for i in range(20)]
    rows[held[0]]["budget"] = "many"
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("c.yaml").write_text("prompts: p.jsonl\nregex: '[ab]'\nheld_out: 0.4\ngroup_size: 2\noutput: run")
    command = ["evaluate", "c.yaml", "--reward", "scores.py:given", "--output", "scores.json", "--model"]
    assert main([*command, model_folder]) == 1
    found, mean = json.loads(Path("scores.json").read_text()), 2 / (len(held) - 1)
    assert (found["prompts"], found["refused_prompts"], found["reward"]) == (len(held), 1, pytest.approx(mean))
    assert f"pass@2           {mean:.4f}" in capsys.readouterr().out
    assert not Path("run").exists()
    for flags, message in [([], "exists"), (["--k", "3"], "pass@3")]:  # before any model loads
        assert main([*command, "no-such-model", *flags]) == 2
        assert message in capsys.readouterr().err
