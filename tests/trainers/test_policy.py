import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import SETTINGS, TASKS, plain_logprobs, tiny_model

from rollout import Choice, ConstraintError, ModelError, Regex, RolloutManager, Task, read_run
from rollout.models import TREE_MODEL_TYPES
from rollout.runs import RunWriter
from trainer_hooks import pack, pad, policy_logprobs, policy_outputs, reference_logprobs, replay, sync_weights


def sample(model, tokenizer, tasks=TASKS, **sampling):
    groups = RolloutManager.from_pretrained(model, tokenizer=tokenizer).generate(tasks, 4, seed=0, **sampling)
    return [t for group in groups for t in group]


def assert_as_sampled(logprobs, trajectories):
    for own, t in zip(logprobs, trajectories, strict=True):
        np.testing.assert_allclose(own.detach(), t.logprobs, atol=1e-4)


def gradients(model, tokenizer, trajectories, **options):
    model.zero_grad()
    outputs = policy_outputs(model, tokenizer, trajectories, entropy=True, **options)
    assert_as_sampled(outputs.logprobs, trajectories)
    sum((i % 3 - 1.5) * row.sum() for i, row in enumerate(outputs.logprobs + outputs.entropies)).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("kind", sorted(TREE_MODEL_TYPES))
def test_packed_and_padded_give_the_sampled_logprobs_and_equal_gradients(tokenizer, kind):
    model = tiny_model(tokenizer, kind, **SETTINGS.get(kind, {}))
    trajectories = sample(model, tokenizer)
    padded = gradients(model, tokenizer, trajectories, packed=False)
    for attention in ["eager"] + ["sdpa"] * (kind != "gemma2"):  # sdpa has no soft cap
        model.set_attn_implementation(attention)
        assert (gradients(model, tokenizer, trajectories, packed=True) - padded).norm() < 1e-4 * padded.norm()


def test_gradients_and_entropy_equal_a_plain_computation(tokenizer, monkeypatch):
    model = tiny_model(tokenizer)
    trajectories = sample(model, tokenizer, temperature=0.7)
    rows = [[], []]
    for t in trajectories:
        logits = model(torch.tensor(t.token_ids)[None]).logits[0, :, : len(tokenizer)]
        cursor, logprob, entropy = t.constraint.compile(tokenizer).start(t.budget), 0, 0
        for at in range(t.prompt_length, len(t.token_ids)):
            allowed = np.flatnonzero(cursor.allowed()).tolist()
            distribution = torch.distributions.Categorical(logits=logits[at - 1, allowed] / 0.7)
            logprob += distribution.log_prob(torch.tensor(allowed.index(t.token_ids[at])))
            entropy += distribution.entropy()
            cursor.advance(t.token_ids[at])
        rows[0].append(logprob)
        rows[1].append(entropy)
    sum((i % 3 - 1.5) * value for i, value in enumerate(rows[0] + rows[1])).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    for narrow, most in ((1024, 1 << 24), (20, 3000)):
        monkeypatch.setattr(replay, "NARROW", narrow)
        monkeypatch.setattr(replay, "MAX_LOGITS", most)
        assert (gradients(model, tokenizer, trajectories) - expected).norm() < 1e-4 * expected.norm()


def test_no_more_logits_are_held_than_the_limit(tokenizer, monkeypatch):
    model = tiny_model(tokenizer)
    trajectories, width, saved, made = sample(model, tokenizer), model.config.vocab_size, [], []
    monkeypatch.setattr(replay, "NARROW", 0)
    monkeypatch.setattr(replay, "MAX_LOGITS", 10 * width)
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.numel()))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        total = torch.cat(policy_logprobs(model, tokenizer, trajectories)).sum()
    total.backward()
    assert max(made) == 10 * width
    assert not [tensor for tensor in saved if tensor.shape[-1:] == (width,) and len(tensor) != model.config.hidden_size]


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.6, "temperature": 1.4}, {"top_k": 1}])
def test_trajectories_read_from_disk_with_top_k_and_top_p(manager, model, tokenizer, tmp_path, sampling):
    with RunWriter(tmp_path / "run", {}) as writer:
        for result in manager.stream(TASKS, 4, seed=0, **sampling):
            writer.add(result)
    trajectories = list(read_run(tmp_path / "run")) + sample(model, tokenizer)
    assert_as_sampled(policy_logprobs(model, tokenizer, trajectories), trajectories)
    moved = policy_logprobs(tiny_model(tokenizer, seed=5), tokenizer, trajectories)
    assert torch.cat(moved).isfinite().all()  # though the sampled tokens are no longer the likeliest


def test_a_token_outside_its_mask_is_an_error(model, tokenizer, smol):
    t = sample(model, tokenizer, [Task("a", Regex("[0-9]{5,9}"), 20, id="digits")])[0]
    ids = t.token_ids.copy()
    ids[t.prompt_length] = tokenizer.encode("x")[0]
    for wrong in (replace(t, token_ids=ids), replace(t, budget=3), replace(t, constraint=Choice(["x"]))):
        with pytest.raises(ConstraintError, match="task digits, sample 0 does not fit"):
            policy_logprobs(model, tokenizer, [wrong])
    with pytest.raises(ConstraintError, match="Is this its tokenizer"):
        policy_logprobs(model, smol, [t])


def test_a_batch_with_nothing_sampled_still_has_gradients(tokenizer):
    model = tiny_model(tokenizer)
    t = sample(model, tokenizer, [Task("a", Choice(["x"]), 5)])[0]
    (logprobs,) = policy_logprobs(model, tokenizer, [replace(t, loss_mask=0 * t.loss_mask)])
    logprobs.sum().backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_other_architectures_are_padded(tokenizer):
    model = tiny_model(tokenizer, "bloom")
    trajectories = sample(model, tokenizer, TASKS[2:])
    assert_as_sampled(policy_logprobs(model, tokenizer, trajectories), trajectories)
    with pytest.raises(ModelError, match="prefix packing"):
        policy_logprobs(model, tokenizer, trajectories, packed=True)
    model.register_forward_hook(lambda _, __, output: replace(output, logits=output.logits * 2))
    with pytest.raises(ModelError, match="changes its logits"):
        policy_logprobs(model, tokenizer, trajectories)


def test_an_unknown_soft_cap_is_noticed_though_the_first_logits_are_far_below_it(tokenizer):
    model = tiny_model(tokenizer, "bloom")
    trajectories = sample(model, tokenizer, TASKS[2:])
    model.register_forward_hook(lambda _, __, output: replace(output, logits=(output.logits / 50).tanh() * 50))
    with pytest.raises(ModelError, match="changes its logits"):
        policy_logprobs(model, tokenizer, trajectories)


@pytest.mark.parametrize("seed", range(5))
def test_a_packed_token_sees_exactly_its_prefix(model, seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.choice([1, 256], rng.integers(1, 9)) for _ in range(30)]
    for hidden_size in (1, 10**6):
        batch = pack(sequences, hidden_size)
        sees = batch.model_inputs(model)["attention_mask"][:, 0] == 0
        for sequence, places in zip(sequences, batch.places, strict=True):
            assert batch.input_ids.flatten()[places].tolist() == sequence.tolist()
            assert batch.position_ids.flatten()[places].tolist() == list(range(len(sequence)))
            row, columns = np.divmod(places, sees.shape[1])
            for n, column in enumerate(columns):
                assert sees[row[n], column].nonzero().flatten().tolist() == columns[: n + 1].tolist()
    assert batch.input_ids.numel() == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})


def test_a_padded_batch(model, tokenizer):
    trajectories = sample(model, tokenizer)
    batch = pad(trajectories, pad_token_id=3)
    for row, t in enumerate(trajectories):
        size = len(t.token_ids)
        assert batch.attention_mask[row].sum() == size
        assert batch.input_ids[row].tolist() == t.token_ids.tolist() + [3] * (batch.input_ids.shape[1] - size)
        assert (batch.loss_mask[row].sum(), batch.logprobs[row, :size].tolist()) == (
            t.loss_mask.sum(),
            t.logprobs.tolist(),
        )


def test_a_policy_with_adapters_is_not_taken_for_its_own_reference(tokenizer):
    model = tiny_model(tokenizer)
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    trajectories = sample(model, tokenizer, TASKS[2:3])
    with pytest.raises(ModelError, match="its own reference"):
        reference_logprobs(model, tokenizer, trajectories)
    assert_as_sampled(reference_logprobs(model.requires_grad_(False), tokenizer, trajectories), trajectories)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_weight_sync(tokenizer, lora, shared):
    base = tiny_model(tokenizer)
    original = copy.deepcopy(base)
    manager = RolloutManager.from_pretrained(base if shared else copy.deepcopy(base), tokenizer=tokenizer)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"])) if lora else base
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    first = manager.generate(TASKS[:1], 2, seed=0)[0]
    for version in (1, 2):
        torch.cat(policy_logprobs(model, tokenizer, first)).sum().backward()
        optimizer.step()
        before = copy.deepcopy(model.state_dict())
        assert sync_weights(manager, model) == version
        assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert first[0].key not in manager.trie
    (group,) = manager.generate(TASKS[:1], 2, seed=0)
    assert_as_sampled(policy_logprobs(model, tokenizer, group), group)
    for t, reference in zip(group, reference_logprobs(model if lora else original, tokenizer, group), strict=True):
        assert not reference.requires_grad
        np.testing.assert_allclose(reference, plain_logprobs(original, tokenizer, t), atol=1e-4)
        assert np.abs(reference.numpy() - t.logprobs).max() > 0.01
