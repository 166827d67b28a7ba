"""What the sampler and the trainers both need to know about a transformers model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollout.constraints.automaton import MAX_BUDGET
from rollout.errors import ModelError
from rollout.images import IMAGE_MODEL_TYPES

if TYPE_CHECKING:
    from rollout.images.processing import Processor

# In these, tokens meet only in attention, and positions come only from `position_ids`, so a tree of sequences can
# go through them at once. The tests compare each with a plain forward pass.
TREE_MODEL_TYPES = frozenset(
    """cohere gemma gemma2 gemma3_text gpt2 gpt_neox granite llama mistral mixtral olmo2 phi phi3 qwen2 qwen3
    qwen3_moe smollm3 starcoder2""".split()  # noqa: SIM905
)
_UNDER_IMAGES = frozenset({"llama", "mistral", "qwen2", "qwen3"})  # the language models that are tested with images
NARROW = 1024  # a mask with at most this many tokens needs only those rows of the output layer


def takes_trees(model: Any) -> bool:
    config, verified = model.config, TREE_MODEL_TYPES
    if config.model_type in IMAGE_MODEL_TYPES:
        config, verified = config.text_config, _UNDER_IMAGES
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return False
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()) and not getattr(
        config, "use_sliding_window", True
    ):
        return False  # its masks and its attention layers disagree about the window
    adapters = getattr(model, "peft_config", {}).values()
    plain_lora = all(a.peft_type == "LORA" and not getattr(a, "alora_invocation_tokens", None) for a in adapters)
    return config.model_type in verified and plain_lora


def model_class(model_type: str | None) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto import modeling_auto as names

    if model_type in IMAGE_MODEL_TYPES:
        return AutoModelForImageTextToText
    if model_type in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(
            f"the vision-language models that are served are {', '.join(IMAGE_MODEL_TYPES)}, not {model_type}"
        )
    return AutoModelForCausalLM


def processor_for(config: Any, given: Any, name: str, revision: str | None) -> Processor | None:
    """The processor that is given, or else the one beside the model. None if the model takes no images."""
    if config.model_type not in IMAGE_MODEL_TYPES or (given is None and not name):
        return None
    from rollout.images.processing import Processor

    processor = Processor.load(name, revision) if given is None else Processor.load(given)
    if processor.token != config.image_token_id:
        raise ModelError(
            f"the model's placeholder is token {config.image_token_id}, and the processor's {processor.token}"
        )
    return processor


def context_window(config: Any) -> tuple[int, str]:
    """The most tokens that the model serves exactly, and what sets that limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":  # past this length, it changes the logprobs of earlier tokens
            limit = parameters["original_max_position_embeddings"]
            return limit, f"the {limit} tokens up to which the model's LongRoPE positions stay fixed"
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next((value for name in names if (value := getattr(config, name, None) or 0) > 0), MAX_BUDGET)
    return limit, f"the model's context window of {limit} tokens"


def is_autocasting() -> bool:
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


def unwrap(model: Any) -> Any:
    """The model inside DistributedDataParallel and torch.compile."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model._orig_mod
    return model


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it does more than its class says, so that no shortcut may stand in for it."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def adapter_state(model: nn.Module) -> str:
    """What peft's layers compute with, besides their tensors."""
    names = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")
    layers = (module for module in model.modules() if type(module).__module__.startswith("peft."))
    return repr(
        [[getattr(layer, name, None) for name in names] for layer in layers if hasattr(layer, "enable_adapters")]
    )


def check_adapters(model: nn.Module, copied: str) -> None:
    """`copied` is the model's `adapter_state` when it was copied. An update brings the copy only tensors."""
    if adapter_state(model) != copied:
        raise ModelError(
            "the model's adapters have been merged, switched, scaled or disabled since the sampler copied it; "
            "put them back as they were before the update"
        )


def head_logits(head: Any, hidden: Tensor, columns: Tensor | None) -> Tensor:
    """The output layer's result for the tokens in `columns`, or for all."""
    if columns is None:
        return head(hidden)
    if type(head) is not nn.Linear or is_hooked(head):
        return head(hidden)[:, columns]
    return nn.functional.linear(hidden, head.weight[columns], None if head.bias is None else head.bias[columns])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turns off dropout and gradients, and then gives each module its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
