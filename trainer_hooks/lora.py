"""Reads a peft LoRA adapter as changes to the weights that it was trained on. It does not import peft."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, dtype

from rollout.errors import ModelError

# Any other setting that is on may change what the factors mean, so it is refused, in later versions of peft too.
_UNDERSTOOD = frozenset(
    """auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules fan_in_fan_out
    alpha_pattern inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_core modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision target_modules
    task_type use_rslora""".split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others also change the base weights
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


class Update(NamedTuple):
    """Adds `scale * left @ right` to a weight."""

    left: Tensor
    right: Tensor
    scale: float

    def added_to(self, weight: Tensor, precision: dtype) -> Tensor:
        left, right = (factor.to(weight.device, precision) for factor in (self.left, self.right))
        return weight.to(precision).addmm(left, right, alpha=self.scale)


def is_adapter(weights: Mapping[str, Any]) -> bool:
    return any(".lora_" in name for name in weights)


def read_adapter(
    adapter: Mapping[str, Tensor], config: Any, base: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Update]]:
    """The weights that the adapter replaces whole, and its updates to others, by their names in `base`."""
    settings = _settings(config)
    whole: dict[str, Tensor] = {}
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for key, value in adapter.items():
        name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if found := _FACTOR.fullmatch(name):
            factors.setdefault((found[1], bool(found[3])), {})[found[2] or found[3]] = value
        elif ".lora_" in name:
            raise ModelError(f"{key} is not a factor as `peft.get_peft_model_state_dict` names them")
        else:
            whole[name] = value
    if not factors:
        raise ModelError("lora= was given, but the weights hold no LoRA factors")
    updates, has_conv1d = {}, _has_conv1d(base)
    for (module, is_embedding), pair in factors.items():
        target, a, b = base.get(f"{module}.weight"), pair.get("A"), pair.get("B")
        if target is None or target.ndim != 2 or not target.is_floating_point():
            raise ModelError(f"the base has no floating-point matrix called {module}.weight")
        if sum(other is target for other in base.values()) > 1:
            raise ModelError(f"{module}.weight is tied to another weight, which its adapter does not change")
        rank = _for_module(module, settings.get("rank_pattern"), settings["r"])
        transposed = is_embedding or bool(settings.get("fan_in_fan_out"))
        outputs, inputs = target.shape[::-1] if transposed else target.shape
        if a is None or b is None or (b.shape, a.shape) != ((outputs, rank), (rank, inputs)):
            raise ModelError(
                f"{module} needs factors A and B of rank {rank} that fit a weight of shape {tuple(target.shape)}, "
                f"with fan_in_fan_out={transposed}"
            )
        if inputs == outputs and not transposed and has_conv1d:  # peft's flag is that of its last layer
            raise ModelError(f"{module} may be a Conv1D layer, but fan_in_fan_out is off, as beside a linear layer")
        alpha = _for_module(module, settings.get("alpha_pattern"), settings["lora_alpha"])
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        updates[f"{module}.weight"] = Update(a.T, b.T, scale) if transposed else Update(b, a, scale)
    sent = {id(base.get(name)) for name in whole}  # one of two tied weights stands for both
    for name, weight in base.items():
        module, _, kind = name.rpartition(".")
        biases = ("all", "lora_only") if f"{module}.weight" in updates else ("all",)
        is_saved = any(f".{own}." in f".{name}" for own in settings.get("modules_to_save") or ())
        if is_saved or (kind == "bias" and settings.get("bias") in biases):
            if id(weight) not in sent:
                raise ModelError(f"the adapter lacks {name}, which it trains")
        elif kind == "weight" and weight.ndim == 2 and _is_target(module, settings) and name not in updates:
            raise ModelError(f"the adapter lacks the factors of {module}, which it trains")
    return whole, updates


def _has_conv1d(base: Mapping[str, Tensor]) -> bool:
    """A linear layer's bias fits its weight's rows, and that of transformers' `Conv1D` its columns."""
    pairs = ((base.get(name.removesuffix("bias") + "weight"), bias) for name, bias in base.items())
    return any(weight is not None and weight.shape[:1] != bias.shape == weight.shape[1:] for weight, bias in pairs)


def _is_target(module: str, settings: Mapping[str, Any]) -> bool:
    """As peft decides it."""

    def among(names: Any) -> bool:
        if isinstance(names, str):
            return bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names or ())

    targets, layers = settings.get("target_modules"), settings.get("layers_to_transform")
    if among(settings.get("exclude_modules")) or not among(targets):
        return False
    if layers in (None, []) or isinstance(targets, str) or module in (targets or ()):
        return True
    pattern = settings.get("layers_pattern") or r"\.[^.]*"
    lead = r"(?:^|.*?\.)" if settings.get("layers_pattern") else ".*?"
    found = re.match(rf"{lead}(?:{pattern if isinstance(pattern, str) else '|'.join(pattern)})\.(?P<at>\d+)\.", module)
    return found is not None and int(found["at"]) in ([layers] if isinstance(layers, int) else layers or ())


def _settings(config: Any) -> Mapping[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping) or not {"r", "lora_alpha"} <= settings.keys():
        raise ModelError("lora= takes a LoraConfig, or the contents of an adapter_config.json")
    for name, value in settings.items():
        if (
            (value and name not in _UNDERSTOOD)
            or (name == "peft_type" and value != "LORA")
            or (name == "init_lora_weights" and value not in _PLAIN_STARTS)
        ):
            raise ModelError(
                f"an adapter with {name}={value!r:.80} cannot be merged exactly; "
                "submit `merge_and_unload().state_dict()` instead"
            )
    return settings


def _for_module(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """As in peft, the first pattern that matches the end of the module's name decides."""
    matching = (value for pattern, value in (patterns or {}).items() if re.match(rf"(.*\.)?({pattern})$", module))
    return next(matching, default)
