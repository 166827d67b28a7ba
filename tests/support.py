"""Small models, and oracles that share no code with the engine."""

import json
import random

import jsonschema
import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Choice, JsonSchema, Regex, Task, Vocabulary

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PERSON = closed(name={"type": "string"}, age={"type": "integer"})


def tiny_tokenizer():
    """A byte-level BPE whose chat template closes a turn with another token than its end token."""
    rng = random.Random(0)
    words = ["name", "age", "yes", "no", "the", "answer", "is", "über", "日本", "value"]
    corpus = [
        json.dumps({rng.choice(words): [rng.randrange(99), rng.choice(words)]}, ensure_ascii=False) for _ in range(300)
    ]
    corpus += [json.dumps({"name": rng.choice(words), "age": {"a": rng.choice(words)}}) for _ in range(100)]
    corpus += [" ".join(rng.choices(words, k=8)) for _ in range(100)]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|end|>", "<|turn|>", "<|done|>", "</think>", "<|python_tag|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE, padding_side="left"
    )


def tiny_model(tokenizer, kind="llama", seed=0, **settings):
    """Random weights, large enough that a wrong position or neighbour moves the logprobs a lot."""
    config = {
        "vocab_size": len(tokenizer) + 11,  # padded, as many real models are
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **config | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@torch.no_grad()
def plain_logprobs(model, tokenizer, trajectory):
    """Each token's logprob from one plain forward pass, under its mask, temperature, top-k and top-p."""
    ids, sampling = trajectory.token_ids, trajectory.sampling
    logits = model(torch.tensor(ids, device=model.device)[None], use_cache=False).logits[0].double().cpu().numpy()
    cursor = trajectory.constraint.compile(Vocabulary.for_model(tokenizer, model)).start(trajectory.budget)
    expected = np.zeros(len(ids))
    for at in range(trajectory.prompt_length, len(ids)):
        allowed = np.flatnonzero(cursor.allowed())
        assert trajectory.loss_mask[at] == (len(allowed) > 1)
        ranked = allowed[np.argsort(-logits[at - 1, allowed])][: sampling.top_k]
        weights = np.exp((logits[at - 1, ranked] - logits[at - 1, ranked[0]]) / sampling.temperature)
        if sampling.top_p:
            weights = weights[: np.searchsorted(np.cumsum(weights / weights.sum()), sampling.top_p) + 1]
        if trajectory.kept is not None and trajectory.loss_mask[at]:
            assert trajectory.kept[at] == len(weights)
        expected[at] = np.log(weights[ranked.tolist().index(ids[at])] / weights.sum())
        cursor.advance(ids[at])
    assert cursor.done
    return expected


def random_walk(automaton, budget, rng):
    """A completion drawn from the masks. Half of the draws favour punctuation, which explores more structure."""
    cursor, tokens, spellings = automaton.start(budget), [], automaton.vocabulary.tokens
    while not cursor.done:
        ids = cursor.mask.ids
        picks = [int(ids[rng.randrange(len(ids))]) for _ in range(rng.choice([1, 40]))]
        tokens.append(max(picks, key=lambda token: any(byte in spellings[token] for byte in b'",[{')))
        cursor.advance(tokens[-1])
    assert len(tokens) <= budget
    assert tokens[-1] in automaton.vocabulary.end_token_ids
    return tokens


def walked_text(automaton, budget, rng):
    tokens = random_walk(automaton, budget, rng)
    return b"".join(map(automaton.vocabulary.spelling, tokens[:-1])).decode()


def strict_loads(text):
    def unique(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"duplicate key in {text}")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=unique)


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


WINDOW = {"sliding_window": 6}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "gemma": {"head_dim": 24},
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**MIXED, "head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "mistral": WINDOW,
    "mixtral": {**WINDOW, "num_local_experts": 4},
    "phi3": WINDOW,
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {**MIXED, "use_sliding_window": True, "head_dim": 16},
    "qwen3_moe": {
        **WINDOW,
        "use_sliding_window": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "smollm3": {**MIXED, "use_sliding_window": True, "no_rope_layers": [0, 1]},
    "starcoder2": WINDOW,
}
TASKS = [
    Task("the answer is yes no " * 12, JsonSchema(PERSON), 30),
    Task("the answer is yes no " * 6 + "value", Regex("[a-c]{2,6}( and [0-9])*"), 16),
    Task([{"role": "user", "content": "über"}], None, 12),
    Task("a", Choice(["only this"]), 20),
    Task("a", Choice(["yes", "no"]), 5),
]


def assert_exact(groups, model, tokenizer, tolerance=1e-4):
    for trajectory in (t for group in groups for t in group):
        np.testing.assert_allclose(trajectory.logprobs, plain_logprobs(model, tokenizer, trajectory), atol=tolerance)
