"""Our batches through verl's own engine, advantages, rollout correction and loss."""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import TASKS, tiny_model
from verl import DataProto
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.utils.losses import ppo_loss
from verl_support import for_engine, infer, make_engine, ratio_errors, verl_config

from rollout import Choice, InputError, Regex, RewardError, RolloutManager, Task
from trainer_hooks import gae, group_advantages, policy_outputs, token_rewards
from trainer_hooks.verl.batches import to_dataproto
from trainer_hooks.verl.engine import ReplayEngine
from trainer_hooks.verl.records import RECORD

LAYOUTS = pytest.mark.parametrize("packed", [False, True], ids=["padded", "remove_padding"])


@pytest.fixture(scope="module")
def config(model_folder):
    return verl_config(model_folder)


@pytest.fixture(scope="module")
def engine(config):
    return make_engine(config)


@pytest.fixture(scope="module")
def sample(model, tokenizer):
    def reward(completions, **_):
        return [1.0 + len(str(completion)) % 3 for completion in completions]

    return partial(RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=reward).generate, seed=0)


@pytest.fixture(scope="module")
def groups(sample):
    return sample(TASKS, 4)


def flat(groups):
    return [t for group in groups for t in group]


def responses(rows, trajectories):
    tails = [row[t.prompt_length :] for row, t in zip(rows, trajectories, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(tails, batch_first=True)


def test_the_layout_is_verls(groups):
    batch = to_dataproto(groups, 7, prompt_length=100, response_length=40)
    batch.check_consistency()
    assert (batch.batch["prompts"].shape, batch.batch["responses"].shape) == ((20, 100), (20, 40))
    for row, t in zip(batch.batch, flat(groups), strict=True):
        real = row["attention_mask"].bool()
        assert row["input_ids"][real].tolist() == t.token_ids.tolist()
        assert row["position_ids"][real].tolist() == list(range(len(t.token_ids)))
        assert row["responses"].tolist() == t.completion_ids.tolist() + [7] * (40 - len(t.completion_ids))
        assert row["rm_scores"].sum() == t.reward
    assert len(set(to_dataproto(groups + groups).non_tensor_batch["uid"])) == 10


def test_bad_batches_are_refused(groups):
    for bad in ([], [[]], groups[0]):
        with pytest.raises(InputError, match="list of lists"):
            to_dataproto(bad)
    with pytest.raises(InputError, match="response_length must be at least"):
        to_dataproto(groups, response_length=3)
    with pytest.raises(RewardError, match="it broke"):
        to_dataproto([[replace(groups[0][0], reward=None, error="it broke")]])


def test_verls_grpo_advantages_are_ours(groups):
    batch = compute_advantage(to_dataproto(groups, budget_penalty=0.5), "grpo").batch
    expected = torch.tensor(np.concatenate([group_advantages(group, budget_penalty=0.5) for group in groups]))
    assert expected.any()
    torch.testing.assert_close(batch["advantages"], expected[:, None] * batch["response_mask"], atol=2e-3, rtol=0)


def test_verls_gae_gets_the_reward_past_a_forced_ending(groups, config):
    batch = to_dataproto(groups)
    batch.batch["values"] = torch.randn(batch.batch["responses"].shape)
    batch = compute_advantage(batch, "gae", gamma=0.9, lam=0.8, config=config.algorithm)
    assert sum(t.loss_mask.any() and not t.loss_mask[-1] for t in flat(groups)) >= 8
    for row, t in zip(batch.batch, flat(groups), strict=True):
        mask = row["response_mask"].bool()
        _, returns = gae(token_rewards(t)[t.loss_mask > 0], row["values"][mask].numpy(), 0.9, 0.8)
        np.testing.assert_allclose(row["returns"][mask], returns, atol=1e-5)


@LAYOUTS
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7}, {"top_k": 5}, {"temperature": 1.3, "top_p": 0.8}])
def test_the_ratio_is_one(engine, sample, sampling, packed):
    batch = to_dataproto(sample(TASKS, 4, **sampling))
    errors = ratio_errors(infer(engine, batch, use_remove_padding=packed)["log_probs"], batch.batch)
    print(f"largest error of the ratio: {errors.max():.1e}")
    assert errors.max() < 1e-3


@LAYOUTS
def test_stock_verl_fails_that_check(config, groups, packed):
    batch = to_dataproto([group for group in groups if group[0].loss_mask.any()])
    logprobs = infer(make_engine(config, FSDPEngineWithLMHead), batch, use_remove_padding=packed)["log_probs"]
    ratios = ((logprobs - batch.batch["rollout_log_probs"]) * batch.batch["response_mask"]).sum(1).exp()
    print(f"median ratio: {ratios.median():.1e}")
    assert ratio_errors(logprobs, batch.batch).min() > 1e-3
    assert ratios.median() < 0.1


def test_rows_keep_their_masks_in_dynamic_batches_with_static_padding(model_folder, groups, sample):
    engine = make_engine(verl_config(model_folder, ".actor.fsdp_config.pad_to_length=true"))
    batch = to_dataproto(groups + sample(TASKS, 4, temperature=0.5))
    batch.reorder(torch.randperm(len(batch)))
    outputs = infer(engine, batch, use_dynamic_bsz=True, max_token_len_per_gpu=300)
    assert ratio_errors(outputs["log_probs"], batch.batch).max() < 1e-3


def test_wide_masks_of_a_real_vocabulary(smol, tmp_path):
    model = tiny_model(smol, hidden_size=16, eos_token_id=smol.eos_token_id)
    model.save_pretrained(tmp_path)
    smol.save_pretrained(tmp_path)
    groups = RolloutManager.from_pretrained(model, tokenizer=smol).generate(TASKS[:3], 4, seed=0)
    batch = to_dataproto([[replace(t, reward=0.0) for t in group] for group in groups])
    assert ratio_errors(infer(make_engine(verl_config(tmp_path)), batch)["log_probs"], batch.batch).max() < 1e-3


def test_rollout_correction_finds_nothing_to_correct(engine, groups):
    batch = to_dataproto(groups)
    batch.batch["old_log_probs"], mask = infer(engine, batch)["log_probs"], batch.batch["response_mask"].clone()
    settings = {"rollout_is": "sequence", "rollout_rs": "token_k1", "rollout_rs_threshold": "0.999_1.001"}
    batch, _ = compute_rollout_correction_and_add_to_batch(batch, settings)
    assert batch.batch["response_mask"].equal(mask)
    assert (batch.batch["rollout_is_weights"][mask.bool()] - 1).abs().max() < 1e-3


@LAYOUTS
def test_entropy_and_gradients_are_those_of_the_core(model_folder, engine, tokenizer, groups, packed):
    batch, model = compute_advantage(to_dataproto(groups), "grpo"), tiny_model(tokenizer)
    batch.batch["old_log_probs"] = batch.batch["rollout_log_probs"]
    actor = omega_conf_to_dataclass(verl_config(model_folder, ".actor.entropy_coeff=0.1").actor_rollout_ref.actor)
    outputs = policy_outputs(model, tokenizer, flat(groups), entropy=True)
    logprobs, entropies = responses(outputs.logprobs, flat(groups)), responses(outputs.entropies, flat(groups))
    (-(batch.batch["advantages"] * logprobs + 0.1 * entropies).sum() / batch.batch["response_mask"].sum()).backward()

    settings = {"use_remove_padding": packed, "calculate_entropy": True}
    torch.testing.assert_close(infer(engine, batch, **settings)["entropy"], entropies.detach(), atol=1e-4, rtol=0)
    with engine.train_mode():
        engine.forward_backward_batch(for_engine(batch, **settings), partial(ppo_loss, config=actor))
        for name, weight in engine.module.named_parameters():
            torch.testing.assert_close(weight.grad.full_tensor(), model.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_verls_loss_learns_a_toy_task(config, tokenizer, estimator):
    def reward(completions, **_):
        return [text.count("a") / 3 for text in completions]

    engine = make_engine(config)
    loss = partial(ppo_loss, config=omega_conf_to_dataclass(config.actor_rollout_ref.actor))
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer), tokenizer=tokenizer, reward_funcs=reward)
    means = []
    for step in range(10):
        batch = to_dataproto(manager.generate([Task("the answer is", Regex("[a-d]{3}"), 4)], 16, step))
        batch.batch["old_log_probs"] = infer(engine, batch, micro_batch_size_per_gpu=16)["log_probs"]
        assert ratio_errors(batch.batch["old_log_probs"], batch.batch).max() < 1e-3
        batch.batch["values"] = torch.zeros_like(batch.batch["rm_scores"])
        batch = compute_advantage(batch, estimator, config=config.algorithm)
        with engine.train_mode():
            engine.train_batch(for_engine(batch, micro_batch_size_per_gpu=16), loss)
        manager.update_weights({name: w.full_tensor() for name, w in engine.module.state_dict().items()})
        means.append(batch.batch["rm_scores"].sum(1).mean().item())
    print(f"mean reward: {means[0]:.2f} to {means[-1]:.2f}")
    assert means[0] < 0.5 and means[-1] > 0.85


def test_a_micro_batch_with_nothing_sampled_still_runs_backward(engine, sample):
    def loss(model_output, **_):
        return model_output["log_probs"].values().sum(), {}

    with engine.train_mode():
        engine.forward_backward_batch(for_engine(to_dataproto(sample([Task("a", Choice(["only this"]))], 4))), loss)
        assert not any(weight.grad.full_tensor().any() for weight in engine.module.parameters())


@pytest.mark.parametrize("setting", ["use_fused_kernels", "calculate_sum_pi_squared", "distillation_use_topk"])
def test_what_needs_unmasked_logits_is_refused(engine, groups, setting):
    with pytest.raises(InputError, match=setting):
        infer(engine, to_dataproto(groups), **{setting: True})


def test_sequence_parallelism_is_refused(engine, groups, monkeypatch):
    monkeypatch.setattr(engine, "use_ulysses_sp", True)
    with pytest.raises(InputError, match="ulysses"):
        infer(engine, to_dataproto(groups))


def test_a_row_without_its_own_record_is_refused(engine, groups):
    batch = to_dataproto(groups)
    with pytest.raises(InputError, match=f'no "{RECORD}"'):
        infer(engine, DataProto(batch.batch))
    batch.non_tensor_batch[RECORD] = batch.non_tensor_batch[RECORD][::-1]
    with pytest.raises(InputError, match="but its row has"):
        infer(engine, batch)


def test_the_overridden_methods_have_not_moved():
    for strategy in ("fsdp", "fsdp2"):
        assert EngineRegistry.get_engine_cls("language_model", strategy) is ReplayEngine
    for name in ("prepare_model_inputs", "prepare_model_outputs"):
        ours, theirs = (inspect.signature(vars(kind)[name]) for kind in (ReplayEngine, FSDPEngineWithLMHead))
        assert list(ours.parameters) == list(theirs.parameters)
        assert f"self.{name}(" in inspect.getsource(FSDPEngineWithLMHead.forward_step)
