"""The oracles are float64 arithmetic, and peft's own merge."""

import copy
import gc
import json
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import TASKS, plain_logprobs, tiny_model

from rollout import RolloutManager, TrajectoryTrie
from rollout.errors import InputError, ModelError
from trainer_hooks import Round, WeightMerger


def weights(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in [("w", (5, 7)), ("b", (7,)), ("s", ())]}
    return {name: value.to(dtype) for name, value in drawn.items()} | {
        "steps": torch.tensor(2**60 + seed),
        "mask": torch.tensor([True, seed % 2 == 0]),
    }


def assert_mean(merged, states, counts, **tolerances):
    assert merged.keys() == states[0].keys()
    for name, value in merged.items():
        if value.is_floating_point():
            mean = np.average([state[name].double().numpy() for state in states], axis=0, weights=counts)
            torch.testing.assert_close(value, torch.tensor(mean).to(states[0][name].dtype), **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_mean_is_weighted_by_samples_and_keeps_dtypes_and_integers(dtype):
    states, counts = [weights(seed, dtype) for seed in range(200)], np.random.default_rng(0).integers(1, 10**6, 200)
    merger, originals = WeightMerger(), copy.deepcopy(states)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(merger.submit, map(str, range(200)), states, counts))
    merged = merger.merge()
    assert_mean(merged, states, counts)
    for name in ("steps", "mask"):
        torch.testing.assert_close(merged[name], states[counts.argmax()][name], rtol=0, atol=0)
    torch.testing.assert_close(states, originals, rtol=0, atol=0)


def test_unchanged_weights_stay_bit_for_bit_even_at_the_edge_of_their_range():
    state = weights(0) | {"large": torch.tensor([65504, -65504], dtype=torch.float16)}
    merger = WeightMerger()
    for count in (3, 10**12, 7):
        merger.submit(f"has {count}", state, count)
    torch.testing.assert_close(merger.merge(), state, rtol=0, atol=0)


def test_a_repeat_counts_once_a_missing_learner_not_at_all_and_no_round_leaks():
    merger = WeightMerger(learners=["a", "b", "c"])
    assert merger.submit("a", weights(1), 1, losses={"policy": 4.0, "kl": torch.tensor(0.5)})
    assert not merger.submit("a", weights(9), 50, losses={"policy": 100.0})
    assert merger.submit("b", weights(2), 3, losses={"policy": 8.0})
    first = merger.merge()
    assert merger.last_round == Round(1, {"a": 1, "b": 3}, {"policy": 7.0, "kl": 0.5}, ("c",))
    merger.submit("a", weights(3), 1, base_version=1)
    torch.testing.assert_close(merger.merge(), weights(3), rtol=0, atol=0)
    assert merger.last_round == Round(2, {"a": 1}, {}, ("b", "c"))
    assert_mean(first, [weights(1), weights(2)], [1, 3])


def test_a_resend_after_its_round_does_not_count_in_the_next():
    merger = WeightMerger()
    merger.submit("a", weights(1), 1)
    merger.merge()
    assert not merger.submit("a", weights(1), 1)
    assert merger.submit("a", weights(2), 1)
    torch.testing.assert_close(merger.merge(), weights(2), rtol=0, atol=0)
    assert not merger.submit("a", weights(1), 1)
    assert merger.submit("a", weights(2), 1, base_version=2)  # it says that it trained again, to no effect


def test_an_empty_round_changes_nothing():
    assert WeightMerger().merge() == {}
    base = weights(0)
    merger = WeightMerger(base, version=4)
    base["w"].zero_()
    torch.testing.assert_close(merger.merge(), weights(0), rtol=0, atol=0)
    assert merger.version == 4


@pytest.mark.parametrize("base", [None, weights(0, torch.float16)], ids=["no base", "base"])
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"base_version": 2}, "stale: it started from version 2, not 3"),
        ({}, {"samples": 0}, "samples must"),
        ({}, {"samples": 1.5}, "samples must"),
        ({}, {"losses": {"kl": float("nan")}}, "'kl' is not finite"),
        ({}, {"losses": 0.5}, "losses must map"),
        ({}, {"weights": {"w": torch.zeros(5, 7)}}, "lacks 'b'"),
        ({}, {"weights": {}}, "must be a state dict"),
        ({"s": torch.tensor(torch.inf)}, {}, "s has values that are not finite"),
        ({"s": torch.tensor(torch.nan)}, {}, "s has values that are not finite"),
        ({"s": torch.tensor(1e6)}, {}, "not finite in torch.float16"),
        ({"b": torch.zeros(1)}, {}, r"b must be a tensor of shape \(7,\)"),
        ({"b": [0.0] * 7}, {}, "b must be a tensor"),
        ({"steps": torch.tensor(1.5)}, {}, "steps is torch.float32"),
        ({"extra": torch.zeros(1)}, {}, "no weight called 'extra'"),
        ({"w.lora_A.weight": torch.zeros(1)}, {}, "pass lora=config"),
    ],
)
def test_a_bad_submission_is_refused_by_name_and_leaves_no_trace(base, change, arguments, message):
    merger, states = WeightMerger(base, version=3), [weights(seed, torch.float16) for seed in (1, 2)]
    merger.submit("good", states[0], 1)
    with pytest.raises((InputError, ModelError), match=f"learner 'bad': .*{message}"):
        merger.submit("bad", **{"weights": weights(5) | change, "samples": 9, "losses": {"x": 1}} | arguments)
    assert merger.submit("bad", states[1], 2)
    assert_mean(merger.merge(), states, [1, 2])
    assert merger.last_round.losses == {}


def test_a_seeded_fraction_is_chosen_anew_each_round():
    names = [f"learner-{i}" for i in range(10)]

    def draws(names, seed):
        merger = WeightMerger(learners=names, fraction=0.3, seed=seed)
        return [(merger.chosen, merger.merge())[0] for _ in range(300)]

    assert draws(names, 0) == draws(names[::-1], 0) != draws(names, 1)
    assert {len(set(chosen)) for chosen in draws(names, 0)} == {3}
    turns = Counter(name for chosen in draws(names, 0) for name in chosen)
    assert all(60 < turns[name] < 120 for name in names)
    merger = WeightMerger(learners=names, fraction=0.01)
    (chosen,) = merger.chosen
    with pytest.raises(InputError, match="not among those chosen"):
        merger.submit(min(set(names) - {chosen}), weights(0), 1)


@pytest.mark.parametrize("option", [{"fraction": 0.5}, {"fraction": 0}, {"learners": "ab"}, {"version": -1}], ids=str)
def test_a_bad_setting_is_refused(option):
    with pytest.raises(InputError, match=next(iter(option))):
        WeightMerger(**option)


@pytest.mark.parametrize("learners", [2, 20])
def test_memory_is_two_models_however_many_learners(learners):
    def held():
        tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor and not found.is_meta)
        return sum({t.untyped_storage().data_ptr(): t.nbytes for t in tensors if t.shape == (331, 337)}.values())

    merger, sent = WeightMerger({name: torch.zeros(331, 337) for name in "abc"}), []
    for learner in range(learners):
        state = {name: torch.rand(331, 337) for name in "abc"}
        sent += map(weakref.ref, state.values())
        merger.submit(learner, state, 1)
    del state
    assert not any(reference() is not None for reference in sent)
    assert held() == 2 * 3 * 331 * 337 * 4
    merger.merge()
    assert held() == 3 * 331 * 337 * 4


def test_publishing_makes_the_managers_next_version_and_collects_its_trie(tokenizer):
    model, *learners = [tiny_model(tokenizer, seed=seed, tie_word_embeddings=True) for seed in range(3)]
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, trie=TrajectoryTrie(keep_versions=1))
    merger = WeightMerger(model.state_dict())
    manager.generate(TASKS[:1])
    assert (merger.publish(manager).version, manager.version, len(manager.trie)) == (0, 0, 1)
    merger.submit("a", learners[0].state_dict(), 1)
    merger.submit("b", dict(learners[1].named_parameters()), 3)  # without the tied name, as in a saved file
    assert (merger.publish(manager).version, manager.version, len(manager.trie)) == (1, 1, 0)

    expected = copy.deepcopy(learners[0])
    for mean, other in zip(expected.parameters(), learners[1].parameters(), strict=True):
        mean.data = (mean.data + 3 * other.data) / 4
    ((trajectory,),) = manager.generate(TASKS[:1])
    np.testing.assert_allclose(trajectory.logprobs, plain_logprobs(expected, tokenizer, trajectory), atol=1e-4)
    manager.update_weights()
    with pytest.raises(InputError, match="manager is at version 2"):
        merger.publish(manager)


def test_a_round_that_the_manager_refuses_stays_open(manager):
    merger = WeightMerger()
    merger.submit("a", weights(1), 1)
    with pytest.raises(ModelError):
        merger.publish(manager)
    assert (merger.version, manager.version) == (0, 0)
    assert_mean(merger.merge(), [weights(1)], [1])


def trained(base, seed, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.3)
    return model


def submit_adapter(merger, name, model, samples):
    return merger.submit(name, peft.get_peft_model_state_dict(model), samples, lora=model.peft_config["default"])


ADAPTERS = {
    "llama": [
        {"r": 2, "lora_alpha": 5, "target_modules": "all-linear"},
        {"r": 8, "use_rslora": True, "target_modules": ["q_proj", "up_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["o_proj", "k_proj"], "rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"1\..*o_proj": 1}},
        {"r": 4, "target_modules": ["embed_tokens", "lm_head"]},
    ],
    "gpt2": [
        {"r": 2, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"},
        {"r": 4, "target_modules": ["attn.c_proj"], "bias": "lora_only"},  # square, and peft sets the flag
    ],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_lora_updates_are_averaged_round_after_round_beside_full_weights(kind, tokenizer):
    base = tiny_model(tokenizer, kind)
    merger = WeightMerger(base.state_dict())
    for seed in (10, 20):
        models = [trained(base, seed + i, **settings) for i, settings in enumerate(ADAPTERS[kind])]
        full = tiny_model(tokenizer, kind, seed).state_dict()
        for count, model in enumerate(models, 1):
            submit_adapter(merger, count, model, count)
        merger.submit("full", full, len(models) + 1)
        states = [*(model.merge_and_unload().state_dict() for model in models), full]
        merged = merger.merge()
        assert_mean(merged, states, range(1, len(states) + 1))
        base.load_state_dict(merged)


def test_a_saved_adapter_merges_into_a_bfloat16_base_with_one_rounding(model, tmp_path):
    base = copy.deepcopy(model).bfloat16()
    merger, adapted = (
        WeightMerger(base.state_dict()),
        trained(copy.deepcopy(base).float(), 0, target_modules=["q_proj"]),
    )
    adapted.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    merger.submit("a", load_file(tmp_path / "adapter_model.safetensors"), 1, lora=config)
    torch.testing.assert_close(merger.merge(), adapted.merge_and_unload().bfloat16().state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["lm_head"]}, "lm_head.weight is tied"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight is tied"),
    ],
)
def test_an_adapter_that_cannot_be_merged_exactly_is_refused(tokenizer, settings, message):
    base = tiny_model(tokenizer, tie_word_embeddings=True)
    with pytest.raises(ModelError, match=f"learner 'a': .*{message}"):
        submit_adapter(
            WeightMerger(base.state_dict()), "a", trained(base, 0, **{"target_modules": ["q_proj"]} | settings), 1
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_square_conv1d_beside_a_linear_layer_is_not_merged_transposed(tokenizer):
    base = tiny_model(tokenizer, "gpt2", tie_word_embeddings=False)
    adapted = trained(base, 0, target_modules=["attn.c_proj", "lm_head"])
    with pytest.raises(ModelError, match="c_proj may be a Conv1D layer"):
        submit_adapter(WeightMerger(base.state_dict()), "a", adapted, 1)


def test_a_broken_adapter_is_refused_and_leaves_no_trace(model):
    merger, adapted = WeightMerger(model.state_dict()), trained(model, 0, target_modules=["k_proj"])
    state, config = peft.get_peft_model_state_dict(adapted), adapted.peft_config["default"].to_dict()
    *others, last = state
    for broken, settings, message in [
        (state | {last: state[last] * torch.nan}, {}, "not finite"),
        ({name: value * 1e30 for name, value in state.items()}, {}, "not finite"),
        ({name: state[name] for name in others}, {}, "needs factors A and B"),
        (state, {"r": 4}, "of rank 4"),
        (state, {"fan_in_fan_out": True}, "fan_in_fan_out=True"),
        (adapted.state_dict(), {}, "get_peft_model_state_dict"),
        (model.state_dict(), {}, "no LoRA factors"),
    ]:
        with pytest.raises(ModelError, match=message):
            merger.submit("a", broken, 1, lora=config | settings)
    with pytest.raises(ModelError, match="give the merger a base"):
        WeightMerger().submit("a", state, 1, lora=config)
    torch.testing.assert_close(merger.merge(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "dropped"),
    [
        ({}, "layers.1."),
        ({"target_modules": "all-linear"}, "up_proj"),
        ({"target_modules": r".*\.0\..*[qv]_proj"}, "v_proj"),
        ({"exclude_modules": ["0.self_attn.q_proj"]}, "v_proj"),
        ({"layers_to_transform": [1]}, "v_proj"),
        ({"layers_to_transform": 0, "layers_pattern": "layers"}, "v_proj"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "lora_embedding"),
        ({"modules_to_save": ["norm", "lm_head"]}, "lm_head"),
        ({"bias": "all"}, "k_proj.bias"),
        ({"bias": "lora_only"}, "bias"),
    ],
    ids=str,
)
def test_a_partial_adapter_is_refused_and_the_whole_one_is_not(tokenizer, settings, dropped):
    base = tiny_model(tokenizer, "qwen2")
    merger, adapted = (
        WeightMerger(base.state_dict()),
        trained(base, 0, **{"target_modules": ["q_proj", "v_proj"]} | settings),
    )
    part = {name: value for name, value in peft.get_peft_model_state_dict(adapted).items() if dropped not in name}
    with pytest.raises(ModelError, match="the adapter lacks"):
        merger.submit("a", part, 1, lora=adapted.peft_config["default"])
    assert submit_adapter(merger, "a", adapted, 1)
    torch.testing.assert_close(merger.merge(), adapted.merge_and_unload().state_dict())
