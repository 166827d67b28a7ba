"""A server delivers each episode as it ends. Training and exports compare those of one task."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rollout.types import Result


def by_task(results: Iterable[Result]) -> Iterator[Result]:
    """The results, with the served episodes of each task joined into one group. Others come first, as they are."""
    served: dict[str, tuple[Result, set[int]]] = {}
    for result in results:
        if not result.group or "ended_by" not in result.group[0].info:
            yield result
            continue
        whole, taken = served.setdefault(result.task_id, (replace(result, group=[]), set()))
        numbers: dict[int, int] = {}
        for t in result.group:
            if t.sample not in numbers:  # each server counts from 0
                numbers[t.sample] = max(taken) + 1 if t.sample in taken else t.sample
                taken.add(numbers[t.sample])
            whole.group.append(replace(t, sample=numbers[t.sample]))
    yield from (whole for whole, _ in served.values())
