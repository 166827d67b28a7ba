"""Real TRL steps."""

import inspect
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
import trl
from peft import LoraConfig
from support import PERSON, plain_logprobs, tiny_model, validator
from transformers import TrainerCallback

import trainer_hooks.trl as hooks
from rollout import BudgetError, InputError, JsonSchema, Regex, RolloutManager, Task
from rollout.backends.embedded.runners import TreeRunner


def length(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture
def make(model_folder, tmp_path):
    def trainer(kind="GRPO", rows=toy.ROWS * 8, rewards=length, model=model_folder, settings=(), **options):
        options = {"constraint": JsonSchema(PERSON), **options}
        config = toy.config(kind, tmp_path, **dict(settings))
        return getattr(hooks, f"{kind}Trainer")(model, rewards, config, toy.dataset(rows), **options)

    return trainer


def watch_ratios(trainer, sampler_logprob):
    """Collects each sequence's ratio from the very tensors that TRL's loss uses, matching rows by their token ids."""
    ratios, original = [], trainer._get_per_token_logps_and_entropies

    def watched(model, input_ids, attention_mask, keep, *args, **options):
        found = original(model, input_ids, attention_mask, keep, *args, **options)
        if options.get("compute_entropy"):
            for ids, mask, logprobs in zip(input_ids, attention_mask, found[0].detach(), strict=True):
                ratios.append(float((logprobs * mask[-keep:]).sum() - sampler_logprob(ids[mask > 0].tolist())))
        return found

    trainer._get_per_token_logps_and_entropies = watched
    return ratios


def recorded(trajectories):
    return lambda ids: next(t.logprobs.sum() for t in trajectories() if t.token_ids.tolist() == ids)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"gradient_accumulation_steps": 2, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "pad_to_multiple_of": 8}, {}),
        ({"beta": 0.1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}, {}),
        ({"beta": 0.1}, {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"])}),
        ({"steps_per_generation": 2, "num_iterations": 2, "max_steps": 8, "learning_rate": 0.0}, {}),
    ],
    ids=["plain", "truncated", "kl", "lora", "iterations"],
)
def test_the_ratio_of_every_sequence_is_one(make, kind, settings, options):
    trainer = make(kind, settings=settings, **options)
    ratios = watch_ratios(trainer, recorded(lambda: trainer.trajectories))
    trainer.train()
    assert len(ratios) >= 24
    assert np.abs(np.exp(ratios) - 1).max() < 1e-3
    assert isinstance(trainer.manager.backend.runner, TreeRunner)
    assert trainer.manager.backend.model is trainer.model
    assert trainer.manager.version == len(toy.logged(trainer, "reward")) - 1
    assert set(toy.logged(trainer, "rollout/valid")) == {1}
    assert min(toy.logged(trainer, "grad_norm")) > 0
    if settings.get("beta"):
        kl = toy.logged(trainer, "kl")
        assert abs(kl[0]) < 1e-6 < abs(kl[-1])
    if "num_iterations" in settings:
        assert toy.logged(trainer, "rollout/staleness") == [0, 1, 2, 3] * 2


def test_stock_trl_fails_the_same_check(model_folder, tmp_path):
    manager, sampled = RolloutManager.from_pretrained(model_folder), []

    def rollouts(prompts, trainer):
        sampled[:] = [
            group[0] for group in manager.generate([Task(p, JsonSchema(PERSON), 20) for p in prompts], seed=0)
        ]
        return {
            "prompt_ids": [t.token_ids[: t.prompt_length].tolist() for t in sampled],
            "completion_ids": [t.completion_ids.tolist() for t in sampled],
            "logprobs": [t.logprobs[t.prompt_length :].tolist() for t in sampled],
        }

    config = toy.config("GRPO", tmp_path, max_steps=1)
    trainer = trl.GRPOTrainer(model_folder, length, config, toy.dataset(), rollout_func=rollouts)
    ratios = watch_ratios(trainer, recorded(lambda: sampled))
    trainer.train()
    assert len(ratios) == 8
    assert np.exp(ratios).max() < 1e-3


def test_gradient_accumulation_gives_the_update_of_one_batch(make):
    updates = []
    for size, parts in ((16, 1), (4, 4)):
        settings = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": parts,
            "max_steps": 1,
            "optim": "sgd",
        }
        trainer = make(settings=settings)
        before = trainer.model.lm_head.weight.detach().clone()
        trainer.train()
        updates.append(trainer.model.lm_head.weight.detach() - before)
    assert (updates[0] - updates[1]).norm() < 0.01 * updates[0].norm()


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_tiny_model_learns(make, kind):
    settings = {"max_steps": 40, "per_device_train_batch_size": 32, "num_generations": 8}
    trainer = make(kind, rewards=toy.reward, constraint=toy.CONSTRAINT, settings=settings)
    trainer.train()
    rewards = toy.logged(trainer, "reward")
    assert rewards[0] < 0.5
    assert np.mean(rewards[-5:]) > 0.7


def test_constraints_and_budgets_come_from_columns(make):
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "schema": json.dumps(PERSON), "regex": None, "budget": 30},
        {"prompt": [{"role": "user", "content": "a"}], "schema": None, "regex": "[0-9]+", "budget": None},
    ]
    seen = []
    trainer = make(
        rows=rows,
        constraint=None,
        rewards=lambda completions, regex, **_: seen.extend(zip(completions, regex, strict=True)) or [0] * 8,
    )
    trainer.train()
    assert {t.budget for t in trainer.trajectories} == {30, 20}
    for (message,), pattern in seen:
        assert message["content"].isdigit() if pattern else validator(PERSON).is_valid(json.loads(message["content"]))
    with pytest.raises(InputError, match="must be text"):
        make(rows=[{"prompt": "a", "schema": PERSON}] * 2, constraint=None).train()
    with pytest.raises(BudgetError, match="budget 2 is below"):
        make(budget=lambda row: 2).train()


def test_the_budget_penalty_callbacks_and_evaluation(make):
    steps = []

    class Counting(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    options = {"budget_penalty": 0.5, "callbacks": [Counting()], "eval_dataset": toy.dataset(toy.ROWS)}
    trainer = make(rewards=lambda completions, **_: [1.0] * len(completions), settings=settings, **options)
    trainer.train()
    assert steps == [1, 2, 3]
    assert toy.logged(trainer, "reward") == [
        1 - 0.5 * share for share in toy.logged(trainer, "rollout/closed_by_budget")
    ]
    assert [t.reward for t in trainer.trajectories] == [
        0.5 if t.finish_reason == "budget" else 1 for t in trainer.trajectories
    ]
    assert toy.logged(trainer, "eval_rollout/logprob_gap")[0] < 1e-4


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_budget_penalty_does_not_score_a_completion_that_has_no_reward(make, kind):
    trainer = make(kind, rewards=lambda **_: [1.0, 1.0, 1.0, None], constraint=toy.CONSTRAINT, budget_penalty=0.5)
    assert trainer._generate_and_score_completions(toy.ROWS[:1] * 4)["advantages"].tolist() == [0] * 4
    assert [t.reward for t in trainer.trajectories] == [1, 1, 1, None]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_truncated_means_closed_by_the_budget_whatever_the_end_token(make, kind):
    trainer = make(kind, settings={"mask_truncated_completions": True}, constraint=Regex("[0-4]|[5-9]+"), budget=4)
    batch = trainer._generate_and_score_completions(toy.ROWS[:1] * 32)
    reasons = [t.finish_reason for t in trainer.trajectories]
    assert len({t.token_ids[-1] for t in trainer.trajectories if t.finish_reason == "stop"}) == 2
    assert "budget" in reasons
    assert batch["completion_mask"].any(1).tolist() == [reason == "stop" for reason in reasons]
    trainer.train()
    assert set(toy.logged(trainer, "completions/clipped_ratio")) == {0}
    assert set(toy.logged(trainer, "clip_ratio/region_mean")) == {0}


def test_a_resumed_run_ends_with_the_same_weights(make, tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    whole, resumed = make(settings=settings), make(settings=settings)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_mixed_precision_dropout_free_sampling_and_experts(make, tokenizer):
    trainer = make(settings={"bf16": True})
    trainer.train()
    assert isinstance(trainer.manager.backend.runner, TreeRunner)
    assert max(toy.logged(trainer, "rollout/logprob_gap")) < 0.05

    experts = tiny_model(tokenizer, "mixtral", num_local_experts=4)
    trainer = make(
        model=experts, processing_class=tokenizer, settings={"router_aux_loss_coef": 0.01, "learning_rate": 0.0}
    )
    trainer.train()
    assert min(toy.logged(trainer, "aux_loss")) > 0
    t = trainer.trajectories[0]
    np.testing.assert_allclose(t.logprobs, plain_logprobs(experts.eval(), tokenizer, t), atol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"min_p": 0.1}, {"repetition_penalty": 1.2}, {"generation_kwargs": {"num_beams": 2}}]
)
def test_sampling_that_cannot_be_rebuilt_is_refused(make, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        make(settings=settings)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_private_methods_that_are_overridden_still_exist(kind):
    ours, theirs = getattr(hooks, f"{kind}Trainer"), getattr(trl, f"{kind}Trainer")
    names = "_generate_single_turn _generate_and_score_completions _prepare_inputs _compute_loss _calculate_rewards"
    for name in names.split():
        assert list(inspect.signature(getattr(ours, name)).parameters) == list(
            inspect.signature(getattr(theirs, name)).parameters
        )
    name = "_get_per_token_logps_and_entropies"
    assert (
        list(inspect.signature(getattr(ours, name)).parameters)[:8]
        == list(inspect.signature(getattr(theirs, name)).parameters)[:8]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_two_processes_under_accelerate(model_folder, tmp_path, kind):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    here = Path(__file__).parent
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(here.parent)}
    command = [sys.executable, here / "two_processes.py", kind, model_folder, tmp_path]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in (0, 1)
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"rank{n}.pt") for n in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert (first["processes"], len(first["gaps"]), first["moved"]) == (2, 3, True)
    assert max(first["gaps"]) < 1e-3
    assert first["prompts"] == second["prompts"]  # one group, cut in two
    assert not set(first["texts"]) & set(second["texts"])
