"""What replay needs besides the tokens, as one string for each row. A string survives all of verl's transports."""

from __future__ import annotations

import json
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from rollout.constraints import Constraint
from rollout.errors import InputError
from rollout.types import NO_VERSION, Sampling, Trajectory

RECORD = "reach_replay"  # the column, or the key in an agent loop's extra fields
_PLAIN = ("task_id", "sample", "prompt_length", "budget", "finish_reason")


def write_record(t: Trajectory) -> str:
    if t.turns:  # verl would count each fork of an episode as a sample of its own
        raise InputError(f"task {t.task_id} is an episode, which the verl hooks do not take; use policy_logprobs")
    if t.images:
        raise InputError(f"task {t.task_id} has images, which the verl hooks do not take; use policy_logprobs")
    return json.dumps(
        {name: getattr(t, name) for name in _PLAIN}
        | {
            "constraint": t.constraint.to_json(),
            "end_token_ids": t.end_token_ids,
            "sampling": asdict(t.sampling),
            # verl's response mask cannot stand in for this: rejection sampling edits it.
            "sampled": t.loss_mask[t.prompt_length :].tolist(),
            "kept": None if t.kept is None else t.kept[t.prompt_length :].tolist(),
        },
        default=lambda number: number.item(),  # settings may be numpy scalars
    )


def read_record(record: str, token_ids: NDArray[np.int64]) -> Trajectory:
    """The trajectory, as far as replay needs it: without its text, logprobs and versions."""
    fields = json.loads(record)
    context = [0] * fields["prompt_length"]
    if (length := len(context) + len(fields["sampled"])) != len(token_ids):
        raise InputError(f"task {fields['task_id']} was sampled with {length} tokens, but its row has {len(token_ids)}")
    return Trajectory(
        **{name: fields[name] for name in _PLAIN},
        token_ids=token_ids,
        logprobs=np.zeros(length, np.float32),
        loss_mask=np.array(context + fields["sampled"], np.int8),
        versions=np.full(length, NO_VERSION, np.int32),
        text="",
        constraint=Constraint.from_json(fields["constraint"]),
        end_token_ids=tuple(fields["end_token_ids"]),
        sampling=Sampling(**fields["sampling"]),
        kept=None if fields["kept"] is None else np.array(context + fields["kept"], np.int32),
    )
