"""A model's logprobs for trajectories, under the masks and the temperature that they were sampled with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.errors import InputError, ModelError
from rollout.images import IMAGE_MODEL_TYPES, prefix_keys
from rollout.images.features import ImageFeatures
from rollout.models import evaluating, head_logits, processor_for, takes_trees, unwrap
from rollout.types import Trajectory
from trainer_hooks.batches import pack, pad
from trainer_hooks.replay import rebuild_picks, score


@dataclass(frozen=True)
class PolicyOutputs:
    """One tensor for each trajectory. All are differentiable."""

    logprobs: list[Tensor]  # float32, aligned with token_ids, and 0 on context and forced tokens
    entropies: list[Tensor] | None  # likewise
    hidden_states: list[Tensor] | None  # [sampled token, channel]: the state that each was sampled from
    aux_loss: Tensor | None  # a mixture of experts' load-balancing loss, for the whole batch


def policy_logprobs(
    model: Any, tokenizer: Any, trajectories: Sequence[Trajectory], *, packed: bool | None = None
) -> list[Tensor]:
    """One differentiable tensor for each trajectory, aligned with its `token_ids`.

    For trajectories with images, give the model's processor as `tokenizer`, or it is loaded by the model's name.
    """
    return policy_outputs(model, tokenizer, trajectories, packed=packed).logprobs


def reference_logprobs(model: Any, tokenizer: Any, trajectories: Sequence[Trajectory]) -> list[Tensor]:
    """As `policy_logprobs`, without gradients or dropout. A peft model's reference is its base model."""
    model = unwrap(model)
    is_peft = hasattr(model, "disable_adapter")
    if not is_peft and hasattr(model, "peft_config") and any(weight.requires_grad for weight in model.parameters()):
        raise ModelError(
            "the model has trainable adapters but is no PeftModel, so it would be its own reference; "
            "pass the result of `peft.get_peft_model`, or a frozen model"
        )
    with model.disable_adapter() if is_peft else nullcontext(), evaluating(model):
        return policy_logprobs(model, tokenizer, trajectories)


def policy_outputs(
    model: Any,
    tokenizer: Any,
    trajectories: Sequence[Trajectory],
    *,
    entropy: bool = False,
    hidden_states: bool = False,
    aux_loss: bool = False,
    packed: bool | None = None,
) -> PolicyOutputs:
    """Runs the trajectories through `model` in one forward pass, prefix-packed by default wherever that is exact."""
    if not len(trajectories) or not all(isinstance(t, Trajectory) for t in trajectories):
        raise InputError("trajectories must be a flat list of Trajectory objects, and not an empty one")
    bare = unwrap(model)
    config, features = bare.config.get_text_config(), _image_features(bare, tokenizer, trajectories)
    keys = [prefix_keys(t.token_ids, t.images) for t in trajectories]
    tokenizer = tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer
    packable = takes_trees(bare) and config._attn_implementation in ("sdpa", "eager") and not aux_loss
    if packed and not packable:
        raise ModelError("prefix packing needs a model type that tree decoding serves, sdpa or eager, and no aux_loss")
    if packable if packed is None else packed:
        needed = [own[: np.flatnonzero(t.loss_mask).max(initial=1)] for t, own in zip(trajectories, keys, strict=True)]
        batch = pack(needed, config.hidden_size)
        inputs, places = batch.model_inputs(bare), [path.tolist() for path in batch.places]
    else:
        padded = pad([replace(t, token_ids=own) for t, own in zip(trajectories, keys, strict=True)], device=bare.device)
        inputs = {"input_ids": padded.input_ids, "attention_mask": padded.attention_mask}
        places = np.arange(padded.input_ids.numel()).reshape(len(trajectories), -1).tolist()

    width = config.vocab_size
    picks = [rebuild_picks(t, tokenizer, width, path) for t, path in zip(trajectories, places, strict=True)]
    counts, flat = [len(own) for own in picks], [pick for own in picks for pick in own]
    with _showing(features, inputs) if features else nullcontext(inputs) as inputs:
        hidden, output = _forward(model, inputs | ({"output_router_logits": True} if aux_loss else {}))
    # With nothing sampled, the zeros still depend on every weight, as backward() and DDP expect.
    scored = (
        score(flat, hidden, partial(_project, bare), entropy)
        if flat
        else output.logits.float().flatten()[:0, None].expand(0, 2)
    )

    sampled = torch.from_numpy(np.concatenate([t.loss_mask for t in trajectories]) > 0).to(scored.device)
    aligned = scored.new_zeros(len(sampled), 2).index_put((sampled,), scored)
    logprobs, entropies = (list(column.split([len(t.token_ids) for t in trajectories])) for column in aligned.unbind(1))
    states = list(hidden[[pick.place for pick in flat]].split(counts)) if hidden_states else None
    return PolicyOutputs(logprobs, entropies if entropy else None, states, output.aux_loss if aux_loss else None)


def _image_features(model: Any, tokenizer: Any, trajectories: Sequence[Trajectory]) -> ImageFeatures | None:
    for t in trajectories if model.config.model_type in IMAGE_MODEL_TYPES else ():
        if not t.images and model.config.image_token_id in t.token_ids:
            raise InputError(f"task {t.task_id}, sample {t.sample} has placeholders, but has lost its images")
    if not (images := [image for t in trajectories for image in t.images]):
        return None
    given = (
        tokenizer if hasattr(tokenizer, "image_processor") else model.name_or_path and _processor(model.name_or_path)
    )
    if (processor := processor_for(model.config, given or None, "", None)) is None:
        raise InputError("trajectories with images need their vision-language model, and its processor as `tokenizer`")
    features = ImageFeatures(model, processor)
    features.hold(images)
    return features


@lru_cache(maxsize=2)
def _processor(name: str) -> Any:
    from rollout.images.processing import Processor

    return Processor.load(name).original


@contextmanager
def _showing(features: ImageFeatures, inputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """By a hook, the vision tower runs inside the model's forward pass, and so under its DDP and its autocast."""
    keys, calls = inputs["input_ids"], []

    def fill(_: Any, __: Any, embeddings: Tensor) -> Tensor:
        calls.append(embeddings.shape)
        return features.fill(embeddings, keys)

    with features.model.get_input_embeddings().register_forward_hook(fill):
        yield inputs | {"input_ids": features.token_ids(keys)}
    if not calls:
        raise ModelError("the model's forward pass skips the hooks on its input embeddings, so it saw no image")


def _forward(model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """The hidden states that reach the output layer, as [place, channel]. That layer gets only a probe."""
    bare, captured = unwrap(model), []

    def probe(hidden: Tensor) -> Tensor:
        return torch.cat([hidden[:1, :1], 32 * hidden[:1, :1]], 1)  # a soft cap shows only on large logits

    def capture(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(arguments[0])
        return (probe(arguments[0]),)

    with bare.get_output_embeddings().register_forward_pre_hook(capture):
        output = model(**inputs, use_cache=False)
    if len(captured) != 1 or captured[0].shape[:2] != inputs["input_ids"].shape:
        raise ModelError(f"{type(bare).__name__} does not pass one hidden state for each token to its output layer")
    if not takes_trees(bare):
        with torch.no_grad():
            own, found = output.logits[0].float(), _project(bare, probe(captured[0])[0], None).float()
        if own.shape != found.shape or ((own - found).abs().amax(1) > 0.02 * own.abs().amax(1)).any():
            raise ModelError(f"{type(bare).__name__} changes its logits after the output layer in an unknown way")
    return captured[0].flatten(0, 1), output


def _project(model: Any, hidden: Tensor, columns: Tensor | None) -> Tensor:
    """The output layer, and what the model's own forward does to its result."""
    logits, config = head_logits(model.get_output_embeddings(), hidden, columns), model.config.get_text_config()
    if model.config.model_type in IMAGE_MODEL_TYPES:  # these have their own output layer, not their language model's
        return logits
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if scaling := getattr(config, "logits_scaling", None):
        logits = logits / scaling
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
