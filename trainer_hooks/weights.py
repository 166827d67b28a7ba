"""Brings a manager up to date after an optimizer step."""

import copy
from typing import Any

from rollout.manager import RolloutManager
from rollout.models import unwrap


def sync_weights(manager: RolloutManager, model: Any) -> int:
    """Makes `model`, a full or a peft one, the manager's next version, and collects the trie. Returns the version.

    If the manager shares the model, nothing is copied. `model` itself is never changed.
    """
    model, own = unwrap(model), getattr(manager.backend, "model", None)
    is_peft = hasattr(model, "merge_and_unload")
    if own is model or (is_peft and own is model.get_base_model()):
        return manager.update_weights()
    if is_peft and not hasattr(own, "merge_and_unload"):
        model = copy.deepcopy(model).merge_and_unload()  # merging and unmerging in place would round the weights
    return manager.update_weights(model.state_dict())
