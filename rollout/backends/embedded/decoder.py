"""Decodes many groups at once, each as a tree: the model runs once for each distinct prefix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.backends import Finished, Request, Sample, Take
from rollout.backends.embedded.attention import Segment
from rollout.backends.embedded.runners import Runner
from rollout.backends.embedded.sampler import Draw, Row, Sampler, Wanted
from rollout.backends.embedded.slots import SharedPrompts, SlotPool, Slots
from rollout.constraints import Cursor, Vocabulary
from rollout.images import prefix_keys
from rollout.images.features import ImageFeatures

_OWN_FIELDS = ("cursor", "tokens", "slots", "logprobs", "choices", "versions")  # which a fork copies


@dataclass(eq=False)
class _Group:
    request: Request
    start: Cursor
    prompt: NDArray[np.int64]  # with images' keys in place of their placeholders, so that two images share nothing
    samples: dict[int, Sample] = field(default_factory=dict)
    admitted: int = 0  # a group that is too large to run at once is admitted in parts


@dataclass(eq=False, slots=True)
class _Branch:
    """The samples of a group that have been identical so far."""

    group: _Group
    members: list[int]
    cursor: Cursor
    tokens: list[int]  # the prompt too
    slots: Slots  # for each position that the branch can reach; the first `fed` are assigned
    fed: int
    logprobs: list[float]
    choices: list[int]
    versions: list[int]

    def push(self, token: int, logprob: float, choices: int, version: int) -> None:
        self.cursor.advance(token)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.choices.append(choices)
        self.versions.append(version)

    def push_forced(self, version: int) -> None:
        while (token := self.cursor.mask.forced) is not None:
            self.push(token, 0.0, 0, version)

    @property
    def reserved(self) -> int:
        """The most slots that it can still take."""
        return len(self.tokens) - self.fed + len(self.members) * self.cursor.remaining


class TreeDecoder:
    """The embedded backend's session. Admission reserves for the worst case, so nothing is ever preempted."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        runner: Runner,
        sampler: Sampler,
        slots: int,
        max_samples: int,
        max_step_tokens: int,
        version: Callable[[], int],
        images: ImageFeatures | None = None,
    ) -> None:
        self._vocabulary, self._runner, self._sampler, self._pool = vocabulary, runner, sampler, SlotPool(slots)
        self._max_samples, self._max_step_tokens = max_samples, max_step_tokens
        self._branches: list[_Branch] = []
        self._waiting: _Group | None = None
        self._finished: list[_Group] = []
        self._prompts = SharedPrompts(self._pool, max_samples)
        self._version, self._stale, self._images = version, False, images

    def step(self, take: Take) -> list[Finished]:
        if self._stale:
            self._recompute()
        try:
            if batch := self._schedule(take):
                self._step(batch)
        except BaseException:
            self._pool, self._branches = SlotPool(self._pool.capacity), []  # some slots were never filled
            self._prompts = SharedPrompts(self._pool, self._max_samples)
            raise
        finished, self._finished = self._finished, []
        return [(group.request, [group.samples[i] for i in range(len(group.samples))]) for group in finished]

    def cancel(self, request: Request) -> None:
        for branch in self._branches:
            if branch.group.request is request:
                self._pool.release(branch.slots[: branch.fed])
                self._prompts.withdraw(id(branch.group))
        self._branches = [branch for branch in self._branches if branch.group.request is not request]
        self._finished = [group for group in self._finished if group.request is not request]
        if self._waiting and self._waiting.request is request:
            self._waiting = None

    def interrupt(self) -> None:
        self._stale = True
        if self._images:
            self._images.hold(())
        self._prompts.clear()  # an offered prompt may have slots that no running branch would fill again

    def _recompute(self) -> None:
        """Fills each running branch's slots again. A slot that several share is filled by the first."""
        filled, room = np.zeros(self._pool.touched, np.bool_), self._max_step_tokens
        segments: list[Segment] = []
        for branch in self._branches:
            start = int(filled[branch.slots[: branch.fed]].sum())
            filled[branch.slots[: branch.fed]] = True
            while start < branch.fed:
                stop = min(branch.fed, start + room)
                segments.append(Segment(branch.tokens, branch.slots, start, stop, id(branch.group)))
                room, start = room - (stop - start), stop
                if not room:
                    self._fill(segments)
                    segments, room = [], self._max_step_tokens
        if segments:
            self._fill(segments)
        self._stale = False

    def _fill(self, segments: list[Segment]) -> None:
        self._sampler.draw([], lambda wanted: self._logits(segments, [], wanted))

    def _logits(self, segments: list[Segment], ready: list[int], wanted: list[Wanted]) -> list[Tensor]:
        if self._images:
            groups = {branch.group for branch in self._branches} | {self._waiting}
            self._images.hold(image for group in groups if group for image in group.request.images)
        return self._runner.logits(segments, ready, wanted, self._pool.touched, self._images)

    def _schedule(self, take: Take) -> list[tuple[_Branch, Segment]]:
        """Gives the step's tokens to the running branches, oldest first, and what is left to new prompts."""
        batch, room = [], self._max_step_tokens
        for branch in self._branches:
            if room:
                batch.append((branch, self._feed(branch, room)))
                room -= len(batch[-1][1])
        samples = reserved = None
        while room and len(self._finished) < self._max_samples:
            if self._waiting is None:
                if (request := take()) is None:
                    break
                start = request.constraint.compile(self._vocabulary).start(request.budget)
                self._waiting = _Group(request, start, prefix_keys(request.prompt, request.images))
            if samples is None or reserved is None:
                samples = sum(len(branch.members) for branch in self._branches)
                reserved = sum(branch.reserved for branch in self._branches)
            admitted = self._admit(self._waiting, self._max_samples - samples, reserved)
            if admitted is None:
                break
            if not admitted.cursor.done:
                batch.append((admitted, self._feed(admitted, room)))
                room -= len(batch[-1][1])
                samples, reserved = samples + len(admitted.members), reserved + admitted.reserved
        return batch

    def _admit(self, group: _Group, samples: int, reserved: int) -> _Branch | None:
        request = group.request
        left = len(request.seeds) - group.admitted
        while True:
            shared = self._prompts.longest_prefix(group.prompt[:-1])  # the last token is run for its logits
            slots = self._pool.available - reserved - len(request.prompt) + len(shared)
            if slots >= min(left, samples) * request.budget or not self._prompts.evict():
                break
        count = min(left, samples, slots // request.budget)
        # A part costs the prompt again, so a group waits until it fits whole, unless it never can.
        whole_fits = left <= self._max_samples and len(request.prompt) + left * request.budget <= self._pool.capacity
        if count <= 0 or (count < left and whole_fits and self._branches):
            return None
        members = list(range(group.admitted, group.admitted + count))
        path = np.empty(len(request.prompt) + request.budget, np.int32)
        path[: len(shared)] = shared
        self._pool.share(shared)
        branch = _Branch(group, members, group.start.copy(), group.prompt.tolist(), path, len(shared), [], [], [])
        group.admitted += count
        if count == left:
            self._waiting = None
        self._branches += self._settle(branch, 0)
        return branch

    def _feed(self, branch: _Branch, room: int) -> Segment:
        start, stop = branch.fed, min(len(branch.tokens), branch.fed + room)
        branch.slots[start:stop] = self._pool.take(stop - start)
        branch.fed, group = stop, branch.group
        prompt = group.prompt
        if start < len(prompt) <= stop:
            self._prompts.offer(id(group), prompt, branch.slots[: len(prompt)])
        return Segment(branch.tokens, branch.slots, start, stop, id(group))

    def _step(self, batch: list[tuple[_Branch, Segment]]) -> None:
        ready = [index for index, (branch, _) in enumerate(batch) if branch.fed == len(branch.tokens)]
        rows = []
        for branch, _ in map(batch.__getitem__, ready):
            request = branch.group.request
            seeds = [request.seeds[member] for member in branch.members]
            rows.append(Row(branch.cursor.mask, request.sampling, seeds, len(branch.logprobs)))
        segments = [segment for _, segment in batch]
        draws = self._sampler.draw(rows, lambda wanted: self._logits(segments, ready, wanted))
        children = {
            batch[index][0]: self._split(batch[index][0], drawn) for index, drawn in zip(ready, draws, strict=True)
        }
        self._branches = [child for branch in self._branches for child in children.get(branch, (branch,))]

    def _split(self, branch: _Branch, draws: list[Draw]) -> list[_Branch]:
        """One branch for each token that its members drew, less those that are finished."""
        members: dict[Draw, list[int]] = {}
        for member, draw in zip(branch.members, draws, strict=True):
            members.setdefault(draw, []).append(member)
        twins = [branch]
        for _ in range(len(members) - 1):
            self._pool.share(branch.slots[: branch.fed])
            twins.append(replace(branch, **{name: getattr(branch, name).copy() for name in _OWN_FIELDS}))
        running = []
        for twin, draw in zip(twins, members, strict=True):
            twin.members = members[draw]
            twin.push(*draw, self._version())
            running += self._settle(twin, len(twin.logprobs) - 1)
        return running

    def _settle(self, branch: _Branch, reported: int) -> list[_Branch]:
        """Takes the forced tokens. Returns the branch unless that finishes it."""
        branch.push_forced(self._version())
        reason, group = branch.cursor.finish_reason, branch.group
        if (report := group.request.on_tokens) and len(branch.logprobs) > reported:
            for member in branch.members:
                report(member, branch.tokens[len(group.request.prompt) + reported :], branch.logprobs[reported:])
        if reason is None:
            return [branch]
        if group.request.continues:
            self._prompts.keep(np.array(branch.tokens[: branch.fed], np.int64), branch.slots[: branch.fed])
        self._pool.release(branch.slots[: branch.fed])
        tokens = branch.tokens[len(group.request.prompt) :]
        sample = Sample(tokens, branch.logprobs, branch.choices, branch.versions, reason)
        group.samples.update(dict.fromkeys(branch.members, sample))
        if len(group.samples) == group.admitted:
            self._prompts.withdraw(id(group))
        if len(group.samples) == len(group.request.seeds):
            self._finished.append(group)
        return []
