"""The embedded backend against plain forward passes."""

import copy
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import stats
from support import PERSON, SETTINGS, SMOL, TASKS, assert_exact, plain_logprobs, tiny_model

from rollout import BudgetError, JsonSchema, ModelError, Regex, RolloutManager, Task
from rollout.backends.embedded import attention, runners
from rollout.backends.embedded.runners import PlainRunner, TreeRunner
from rollout.models import TREE_MODEL_TYPES


def tokens_of(groups):
    return [[t.token_ids.tolist() for t in group] for group in groups]


@pytest.mark.parametrize("kind", sorted(TREE_MODEL_TYPES))
@pytest.mark.parametrize("kernel", [True, False])
def test_logprobs_equal_a_plain_forward_pass(tokenizer, kind, kernel):
    model = tiny_model(tokenizer, kind, **SETTINGS.get(kind, {}))
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, TreeRunner)
    manager.backend.runner.use_kernel = kernel  # without it, the path that a GPU takes
    assert_exact(manager.generate(TASKS, group_size=4, seed=0), model, tokenizer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_logprobs_on_cuda(tokenizer, kind):
    model = tiny_model(tokenizer, kind, **SETTINGS.get(kind, {})).cuda()
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, TreeRunner)
    assert_exact(manager.generate(TASKS, group_size=4, seed=0, top_p=0.9), model, tokenizer, 1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_on_cuda_waits_for_the_device_once(tokenizer):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer).cuda(), tokenizer=tokenizer)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            (group,) = manager.generate([Task("a", Regex("[a-z]{30}"), 31)], group_size=4, seed=0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) <= max(len(t.completion_ids) for t in group)


def test_logprobs_of_a_real_model():
    manager = RolloutManager.from_pretrained(SMOL, dtype="float32", device="cpu")
    chat = [{"role": "user", "content": "Ann is 31. " * 60 + "Give her name and age as JSON."}]
    groups = manager.generate([Task(chat, JsonSchema(PERSON), 20), Task("Once upon", None, 10)], group_size=3, seed=0)
    assert_exact(groups, manager.backend.model, manager.tokenizer, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(model, tokenizer, dtype):
    manager = RolloutManager.from_pretrained(copy.deepcopy(model).to(dtype), tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, TreeRunner)
    assert_exact(manager.generate(TASKS, group_size=4, seed=0), model, tokenizer, 0.15)


@pytest.mark.parametrize(("kind", "settings"), [("bloom", {}), ("mamba", {"initializer_range": 0.1})])
def test_other_architectures_take_the_exact_slow_path(tokenizer, kind, settings, caplog):
    model = tiny_model(tokenizer, kind, **settings)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, PlainRunner)
    assert "exact, but slow" in caplog.text
    assert_exact(manager.generate(TASKS[2:], group_size=2, seed=0), model, tokenizer)


def test_the_probe_catches_a_tree_that_disagrees(model, tokenizer, monkeypatch):
    attend = attention.Step.attend
    monkeypatch.setattr(attention.Step, "attend", lambda *args: attend(*args) * 1.1)
    assert isinstance(RolloutManager.from_pretrained(model, tokenizer=tokenizer).backend.runner, PlainRunner)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 1}, {"temperature": 1.7, "top_k": 30, "top_p": 0.9}],
)
@pytest.mark.parametrize("narrow", [0, 1024])
def test_logprobs_are_those_after_temperature_and_truncation(manager, model, tokenizer, sampling, narrow, monkeypatch):
    monkeypatch.setattr("rollout.backends.embedded.sampler.NARROW", narrow)
    assert_exact(manager.generate(TASKS, group_size=4, seed=0, **sampling), model, tokenizer)


def test_the_generation_config_changes_nothing(manager, model, tokenizer):
    other = copy.deepcopy(model)
    other.generation_config.update(do_sample=True, temperature=0.1, top_k=2, repetition_penalty=2.0)
    groups = RolloutManager.from_pretrained(other, tokenizer=tokenizer).generate(TASKS, 4, seed=0)
    assert tokens_of(groups) == tokens_of(manager.generate(TASKS, 4, seed=0))


def test_a_groups_samples_are_independent_draws_from_the_masked_distribution(tokenizer):
    model = tiny_model(tokenizer, initializer_range=0.05)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    groups = manager.generate([Task("is", Regex("[xq]{1,2}[!#]?"), 4)] * 1500, group_size=4, seed=0)
    examples = {tuple(t.completion_ids): t for group in groups for t in group}
    chance = {ids: np.exp(plain_logprobs(model, tokenizer, t).sum()) for ids, t in examples.items()}
    assert sum(chance.values()) == pytest.approx(1)

    counts = Counter(tuple(t.completion_ids) for group in groups for t in group)
    assert stats.chisquare([counts[ids] for ids in chance], [6000 * p for p in chance.values()]).pvalue > 1e-3

    # Pairs within a group follow the product distribution: of whole texts, and so of what follows a shared prefix.
    by_text = Counter()
    for ids, p in chance.items():
        by_text[examples[ids].text[:2]] += p
    for first, second in [(0, 1), (1, 3), (2, 3)]:
        pairs = Counter((group[first].text[:2], group[second].text[:2]) for group in groups)
        cells = [(a, b) for a in by_text for b in by_text]
        expected = [1500 * by_text[a] * by_text[b] for a, b in cells]
        assert stats.chisquare([pairs[cell] for cell in cells], expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "limits", [{"max_samples": 1}, {"max_samples": 5}, {"max_step_tokens": 7}, {"kv_cache_gb": 150 * 512 / 2**30}]
)
def test_a_seed_fixes_each_sample_whatever_else_is_in_the_batch(manager, model, tokenizer, limits):
    expected = tokens_of(manager.generate(TASKS, group_size=6, seed=3))
    limited = RolloutManager.from_pretrained(model, tokenizer=tokenizer, **limits)
    assert tokens_of(limited.generate(TASKS[::-1], group_size=6, seed=3))[::-1] == expected
    assert tokens_of(limited.generate(TASKS[2:3], group_size=2, seed=3)) == [expected[2][:2]]
    assert tokens_of(limited.generate([replace(TASKS[2], budget=5), TASKS[2]], 6, seed=3))[1] == expected[2]
    assert tokens_of(limited.generate(TASKS[2:3], group_size=2, seed=4)) != [expected[2][:2]]


def test_kv_memory_stays_under_its_bound(model, tokenizer, monkeypatch):
    rng, bound, peak = random.Random(0), 300 * 512, 0
    logits = TreeRunner.logits

    def measured(runner, *args):
        nonlocal peak
        found = logits(runner, *args)
        peak = max(peak, sum(store.nbytes for layer in runner._store.layers for store in layer))
        return found

    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, kv_cache_gb=bound / 2**30, max_step_tokens=50)
    monkeypatch.setattr(TreeRunner, "logits", measured)
    tasks = [Task([9] * rng.randrange(60) + [rng.randrange(9, 12)], None, rng.randint(1, 40)) for _ in range(100)]
    groups = manager.generate(tasks, group_size=3, seed=0)
    assert 0 < peak <= bound
    assert not manager.backend.runner._store.layers
    assert_exact(groups, model, tokenizer)
    with pytest.raises(BudgetError, match="the 300 tokens that kv_cache_gb"):
        manager.generate([Task([9] * 200, None, 101)])


def test_the_model_runs_once_for_each_distinct_prefix(manager, monkeypatch):
    fed = []
    step = runners.Step
    monkeypatch.setattr(
        runners, "Step", lambda segments, *args: fed.extend(map(len, segments)) or step(segments, *args)
    )
    tasks = [Task([9] * 20 + [last], Regex("[xq] and then [xq]{2}"), 20) for last in (10, 11)]
    groups = manager.generate(tasks, group_size=32, seed=0)
    prefixes = {
        tuple(t.token_ids[:n]) for group in groups for t in group for n in range(1, np.flatnonzero(t.loss_mask)[-1] + 1)
    }
    assert sum(fed) == len(prefixes)


def test_a_shared_model_is_left_as_it_was(tokenizer):
    model = tiny_model(tokenizer, "gpt2").train()
    head = model.lm_head
    groups = RolloutManager.from_pretrained(model, tokenizer=tokenizer).generate(TASKS, 2, seed=0)
    assert model.training
    assert model.lm_head is head
    assert model.config._attn_implementation == "eager"
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    assert_exact(groups, model.eval(), tokenizer)  # so dropout was off


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.weight", "model.norm.weight"])
def test_broken_weights_are_an_error_not_a_sample(tokenizer, name):
    model = tiny_model(tokenizer)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    model.state_dict()[name].fill_(torch.nan)
    manager.update_weights()
    with pytest.raises(ModelError, match="NaN"):
        manager.generate(TASKS)


def test_longrope_is_served_only_where_its_positions_are_fixed(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    model = tiny_model(tokenizer, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert_exact(manager.generate([Task([9] * 20, None, 12)], 2, seed=0), model, tokenizer)
    with pytest.raises(BudgetError, match="LongRoPE"):
        manager.generate([Task([9] * 20, None, 13)])


def test_the_sampler_follows_a_shared_models_adapters(tokenizer):
    model = get_peft_model(tiny_model(tokenizer), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    model.add_adapter("other", LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, TreeRunner)
    for change in (model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("other")):
        change()
        assert_exact(manager.generate(TASKS[:1], 2, seed=0), model, tokenizer)
    with model.disable_adapter():
        assert_exact(manager.generate(TASKS[:1], 2, seed=0), model, tokenizer)


def test_an_adapter_that_looks_at_the_sequence_takes_the_slow_path(tokenizer):
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[9], init_lora_weights=False
    )
    model = get_peft_model(tiny_model(tokenizer), config).eval()
    groups = RolloutManager.from_pretrained(model, tokenizer=tokenizer).generate([Task([8, 9, 10], None, 6)], 2, seed=0)
    assert_exact(groups, model, tokenizer)


def test_limits_follow_a_model_that_is_converted(tokenizer):
    model = tiny_model(tokenizer, "gpt2").half()
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, kv_cache_gb=200 * 512 / 2**30)
    assert manager.backend.length_limit[0] == 200
    model.float()
    assert manager.backend.length_limit[0] == 100
    assert_exact(manager.generate(TASKS[2:], 2, seed=0), model, tokenizer)
    model.resize_token_embeddings(400)
    with pytest.raises(ModelError, match="resized"):
        manager.generate(TASKS[2:])


def test_long_prompts_and_large_groups_in_blocks(model, tokenizer, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_MASK_CELLS", 5000)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    manager.backend.runner.use_kernel = False
    assert_exact(manager.generate([Task(list(range(9, 200)), None, 5)], 40, seed=0), model, tokenizer)


def test_the_callers_thread_limit_stands(model_folder):
    code = f"import torch, rollout; torch.set_num_threads(1); rollout.RolloutManager.from_pretrained({model_folder!r})"
    assert (
        subprocess.run([sys.executable, "-c", code + "; exit(torch.get_num_threads() - 1)"], check=False).returncode
        == 0
    )
