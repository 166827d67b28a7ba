"""verl's FSDP engine, with logprobs and entropies under the distributions that were sampled from.

Importing this registers it for the actor and the reference model, through verl's public registry.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from rollout.errors import InputError
from trainer_hooks.replay import Pick, rebuild_picks, score
from trainer_hooks.verl.records import RECORD, read_record

# Each of these hides the logits, or computes something from the unmasked ones.
_UNSUPPORTED = ("use_fused_kernels", "calculate_sum_pi_squared", "distillation_use_topk")


# verl's own entry names no vendor, and one that does takes precedence.
@EngineRegistry.register(
    model_type="language_model",
    backend=["fsdp", "fsdp2"],
    device=os.getenv("VERL_ENGINE_DEVICE") or get_device_name(),
    vendor=os.getenv("VERL_ENGINE_VENDOR") or get_vendor(),
)
class ReplayEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    def prepare_model_inputs(self, micro_batch: Any) -> Any:
        refused = [name for name in _UNSUPPORTED if _setting(micro_batch, name, False)]
        refused += ["ulysses_sequence_parallel_size above 1"] if self.use_ulysses_sp else []
        if refused:
            raise InputError(f"mask replay cannot be used with {', '.join(refused)}")
        return super().prepare_model_inputs(micro_batch)

    def prepare_model_outputs(
        self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, Tensor]:
        """As in verl, a position holds the value for the token after it. That is 0 unless the token was sampled."""
        logits = output.logits.full_tensor() if isinstance(output.logits, DTensor) else output.logits
        input_ids, width = micro_batch["input_ids"], logits.shape[-1]
        tokens, offsets = input_ids.values().cpu().numpy(), input_ids.offsets().tolist()
        packed = _setting(micro_batch, "use_remove_padding", True)
        picks: list[Pick] = []
        targets: list[int] = []
        for row, (record, mask) in enumerate(zip(_records(micro_batch), micro_batch["response_mask"], strict=True)):
            if not mask.any():  # verl fills up a batch with such rows, and gives them another row's record
                continue
            if record is None:
                raise InputError(f'a row has no "{RECORD}": it must come from ReachAgentLoop or to_dataproto')
            trajectory = read_record(record, tokens[offsets[row] : offsets[row + 1]])
            start = offsets[row] if packed else row * logits.shape[1]
            own = rebuild_picks(trajectory, self.model_config.tokenizer, width, range(start, logits.shape[:2].numel()))
            picks += own
            targets += [pick.place - start + offsets[row] for pick in own]

        flat, entropy = logits.flatten(0, 1), _setting(micro_batch, "calculate_entropy", False)
        # With nothing sampled, the zeros still depend on the weights: every rank must take part in backward().
        scored = score(picks, flat, _columns, entropy) if picks else flat[:0, :2].float()
        places = torch.tensor(targets, dtype=torch.long, device=scored.device)
        aligned = scored.new_zeros(len(tokens), 2).index_put((places,), scored)
        return {
            name: torch.nested.nested_tensor_from_jagged(aligned[:, column].contiguous(), input_ids.offsets())
            for column, name in enumerate(["log_probs", "entropy"] if entropy else ["log_probs"])
        }


def _setting(micro_batch: Any, name: str, default: bool) -> bool:
    return tensordict_utils.get_non_tensor_data(micro_batch, name, default)


def _records(micro_batch: Any) -> list[str | None]:
    """A `DataProto` has a column for each of an agent loop's extra fields. TransferQueue has one for them all."""
    if RECORD in micro_batch:
        return tensordict_utils.get(micro_batch, RECORD)
    return [extra.get(RECORD) for extra in tensordict_utils.get(micro_batch, "extra_fields", [{}] * len(micro_batch))]


def _columns(logits: Tensor, columns: Tensor | None) -> Tensor:
    """The model has already applied its output layer."""
    return logits if columns is None else logits[:, columns]
