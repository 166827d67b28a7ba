"""The compiled kernels against torch's."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import SETTINGS, TASKS, assert_exact, tiny_model

from rollout import RolloutManager, Task
from rollout.backends.embedded.cpu import products
from rollout.backends.embedded.cpu.layers import accelerate
from rollout.backends.embedded.runners import TreeRunner


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    if request.param not in products.DTYPES:
        pytest.skip("on this CPU, torch does these products")
    return request.param


def accelerated(layer):
    accelerate(torch.nn.Sequential(layer))
    assert "forward" in vars(layer)
    return layer


def test_the_product_rounds_the_exact_one(dtype):
    torch.manual_seed(0)
    shapes = [(1, 2, 8), (2, 48, 24), (17, 30, 24), (100, 6000, 16), (700, 578, 8)]
    for tokens, depth, outputs in shapes + [(tokens, 64, 40) for tokens in range(1, 70)]:
        layer, inputs = torch.nn.Linear(depth, outputs).to(dtype), torch.randn(1, tokens, depth).to(dtype)
        exact = torch.nn.functional.linear(inputs.double(), layer.weight.double(), layer.bias.double())
        found = accelerated(layer)(inputs)
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_a_product_under_autocast_has_its_type(dtype, autocast):
    layer = accelerated(torch.nn.Linear(16, 8).to(dtype))
    with torch.autocast("cpu", autocast):
        assert layer(torch.ones(3, 16, dtype=dtype)).dtype == autocast


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_fused_layers_round_as_the_stock_ones_do(tokenizer, kind, dtype, monkeypatch):
    settings = SETTINGS.get(kind, {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"})
    model = tiny_model(tokenizer, kind, **settings | {"head_dim": 32}).to(dtype)
    for weight in model.parameters():  # biases and norms start at 0 and 1
        weight.data += 0.1 * torch.randn_like(weight)
    manager, results = RolloutManager.from_pretrained(model, tokenizer=tokenizer), []
    for dtypes in ({dtype}, set()):
        monkeypatch.setattr(products, "DTYPES", dtypes)
        results.append([t for group in manager.generate(TASKS, 4, seed=0) for t in group])
        assert all(("forward" in vars(layer)) == bool(dtypes) for layer in manager.backend.runner._twin.model.layers)
    same = [(a, b) for a, b in zip(*results, strict=True) if np.array_equal(a.token_ids, b.token_ids)]
    gaps = np.concatenate([abs(a.logprobs - b.logprobs)[a.loss_mask == 1] for a, b in same])
    assert len(same) >= 16
    assert np.median(gaps) < 1e-5
    assert gaps.max() < (0.1 if dtype == torch.bfloat16 else 1e-4)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("width", "heads", "key_heads"), [(128, 14, 2), (256, 2, 1), (80, 3, 3), (6, 3, 1)])
def test_heads_of_real_and_odd_sizes(tokenizer, width, heads, key_heads):
    sizes = {"head_dim": width, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    model = tiny_model(tokenizer, "qwen3", **sizes)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert isinstance(manager.backend.runner, TreeRunner)
    assert_exact(manager.generate([*TASKS, Task([9, 8, 7] * 200, None, 3)], 3, seed=0), model, tokenizer)


def test_a_product_refuses_inputs_of_another_width(dtype):
    with pytest.raises(ValueError, match="channels"):
        accelerated(torch.nn.Linear(32, 8).to(dtype))(torch.ones(3, 16, dtype=dtype))


def assign(model):
    model.load_state_dict({name: weight * 1.3 for name, weight in model.state_dict().items()}, assign=True)


def prune(model):
    mlp = model.model.layers[0].mlp
    for linear, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
        linear.weight.data = linear.weight.data.narrow(axis, 0, 90).clone(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("change", [assign, prune, torch.nn.Module.share_memory])
def test_weights_may_move_between_two_steps(tokenizer, change):
    model = tiny_model(tokenizer, head_dim=32)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    with manager.background(snapshot=False):
        manager.generate(TASKS[:1])
        change(model)
        manager.update_weights()
        assert_exact(manager.generate(TASKS, 2, seed=0), model, tokenizer)


def test_sampling_leaves_a_trainer_free_to_release_the_weights(tokenizer):
    model = tiny_model(tokenizer, "qwen2", head_dim=32)
    RolloutManager.from_pretrained(model, tokenizer=tokenizer).generate(TASKS)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


def test_another_norm_and_biases_of_another_type_keep_their_own_code(tokenizer):
    model = tiny_model(tokenizer, "qwen2", head_dim=32).bfloat16()
    model.model.layers[0].input_layernorm = torch.nn.RMSNorm(64, 1e-6, dtype=torch.bfloat16)
    bias = model.model.layers[1].self_attn.q_proj.bias
    bias.data = bias.data.float()
    with torch.autocast("cpu", torch.bfloat16):
        manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
        assert isinstance(manager.backend.runner, TreeRunner)
        assert_exact(manager.generate(TASKS, 2, seed=0), model, tokenizer, 0.15)


def test_kernels_follow_a_swapped_activation_and_float32_embeddings(tokenizer):
    model = tiny_model(tokenizer, head_dim=32).bfloat16()
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert_exact(manager.generate(TASKS, group_size=2, seed=0), model, tokenizer, 0.15)
    model.model.embed_tokens.float()
    with torch.autocast("cpu", torch.bfloat16):
        assert_exact(manager.generate(TASKS, group_size=2, seed=0), model, tokenizer, 0.15)


@pytest.mark.slow
def test_kernels_round_alike_when_compiled_and_when_loaded(tokenizer, tmp_path):
    tiny_model(tokenizer, head_dim=32).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    script = f"""
import rollout
manager = rollout.RolloutManager.from_pretrained({str(tmp_path)!r})
(group,) = manager.generate([rollout.Task(list(range(5, 150)), None, 40)], 4, seed=0)
print([t.logprobs.tolist() for t in group])
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    compiled, loaded = (subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2))
    assert compiled == loaded
