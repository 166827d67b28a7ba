"""The weight-versioned store of trajectories.

Token ids are shared in a radix tree. Logprobs, loss masks and versions belong to each trajectory, because the same
tokens have other logprobs under other weights, another budget or another role.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout.errors import InputError, TrieFullError
from rollout.images import ShownImage, prefix_keys
from rollout.radix import WIDTH, RadixTree
from rollout.trie_records import INT32_LIMIT, VALUES_PER_TOKEN, Record
from rollout.types import NO_VERSION, is_count

if TYPE_CHECKING:
    from rollout.constraints import Vocabulary
    from rollout.text_index import TextIndex

_CONTEXT_VALUES = ((0, np.float32), (0, np.int8), (NO_VERSION, np.int32))  # logprob, loss mask and version


class Stored(NamedTuple):
    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    loss_mask: NDArray[np.int8]
    versions: NDArray[np.int32]


class Match(NamedTuple):
    length: int
    key: int | None  # a trajectory that starts with the matched tokens


class Lookup(NamedTuple):
    """A text as tokens. The first `matched` are those of trajectory `key`; the rest are newly encoded context."""

    token_ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    loss_mask: NDArray[np.int8]
    versions: NDArray[np.int32]
    matched: int
    key: int | None
    ambiguous: bool  # the matched text is also recorded as other tokens
    lost: bool  # a completion in the rest was recorded once, but has been collected or evicted


@dataclass(frozen=True)
class TrieStats:
    trajectories: int
    pinned: int
    nodes: int
    tokens: int  # distinct ones, which `max_tokens` caps
    total_tokens: int  # the trajectories' lengths added up
    sharing: float  # total_tokens / tokens
    hit_rate: float  # the share of the tokens given to `match` or `insert` that were there already
    tokens_by_version: dict[int, int]  # sampled and forced tokens
    evicted: int  # trajectories, so far
    collected: int


class TrajectoryTrie:
    """Thread-safe. Holds at most `max_tokens` distinct tokens, and evicts the least recently used trajectories."""

    def __init__(self, keep_versions: int = 2, max_tokens: int = 10**8) -> None:
        if not is_count(keep_versions) or not is_count(max_tokens):
            raise InputError(
                f"keep_versions and max_tokens are whole numbers from 1, not {keep_versions!r} and {max_tokens!r}"
            )
        self.keep_versions, self.max_tokens = keep_versions, max_tokens
        self._lock = threading.Lock()
        self._tree = RadixTree()
        self._texts: TextIndex | None = None
        self._loose: OrderedDict[int, Record] = OrderedDict()  # the least recently used first
        self._pinned: dict[int, Record] = {}
        self._next_key = self._weight = self._pinned_weight = 0
        self._asked = self._hit = self._evicted = self._collected = 0

    def __len__(self) -> int:
        with self._lock:
            return len(self._loose) + len(self._pinned)

    def __contains__(self, key: object) -> bool:
        with self._lock:
            return key in self._loose or key in self._pinned

    def keys(self) -> list[int]:
        """In the order of insertion."""
        with self._lock:
            return sorted([*self._loose, *self._pinned])

    def insert(
        self,
        token_ids: ArrayLike,
        logprobs: ArrayLike,
        loss_mask: ArrayLike,
        version: int | ArrayLike,
        *,
        prompt_length: int | None = None,
        pin: bool = False,
        note: Any = None,
        images: Sequence[ShownImage] = (),
    ) -> int:
        """Copies a trajectory in, and returns a key that is never used again.

        `version` is one for all generated tokens, or one a token with NO_VERSION on context. With one version, the
        first `prompt_length` tokens are context: by default, those before the first trained token.
        `note` is kept, as it is, for as long as the trajectory. Its `images` are part of its prefixes.
        Raises TrieFullError, and changes nothing, if it cannot fit beside what is pinned.
        """
        data = _as_bytes(token_ids, images)
        if not data:
            raise InputError("a trajectory needs at least one token")
        record = Record(len(data) // WIDTH, logprobs, loss_mask, version, prompt_length)
        record.note, record.images = note, tuple(images)
        tree, weight, most_weight = self._tree, record.weight, VALUES_PER_TOKEN * self.max_tokens
        with self._lock:
            found = tree.find(data)
            if tree.pinned_tokens + record.length > self.max_tokens or self._pinned_weight + weight > most_weight:
                needed = tree.pinned_tokens + record.length - tree.pinned_prefix(found)
                if needed > self.max_tokens or self._pinned_weight + weight > most_weight:
                    raise TrieFullError(
                        f"a trajectory of {record.length} tokens does not fit under max_tokens={self.max_tokens} "
                        f"beside {len(self._pinned)} pinned trajectories of {tree.pinned_tokens} tokens"
                    )
            key, self._next_key = self._next_key, self._next_key + 1
            self._asked, self._hit = self._asked + record.length, self._hit + found[2] // WIDTH
            record.node, self._loose[key] = tree.add(data, key, found), record
            self._weight += weight
            while tree.tokens > self.max_tokens or self._weight > most_weight:
                self._drop(next(iter(self._loose)), lost=True)
                self._evicted += 1
            if pin:
                self._pin(key)
            return key

    def get(self, key: int) -> Stored:
        """New arrays for a trajectory. KeyError once it is removed, evicted or collected."""
        with self._lock:
            return self._stored(self._use(key))

    def note(self, key: int) -> Any:
        with self._lock:
            return self._use(key).note

    def match(self, token_ids: ArrayLike, images: Sequence[ShownImage] = ()) -> Match:
        """The longest stored prefix of these tokens, with these images at their placeholders."""
        data = _as_bytes(token_ids, images)
        with self._lock:
            node, _, matched = self._tree.find(data)
            self._asked, self._hit = self._asked + len(data) // WIDTH, self._hit + matched // WIDTH
            if not matched:
                return Match(0, None)
            keys = node.first_end().keys
            assert keys
            keys.add(key := keys.pop())  # iterating would skip over all that was removed
            self._use(key)
            return Match(matched // WIDTH, key)

    def index_text(self, tokenizer: Any, vocabulary: Vocabulary | None = None) -> None:
        """Makes `lookup` possible. A manager does this for its trie."""
        from rollout.constraints import Vocabulary
        from rollout.text_index import TextIndex

        with self._lock:
            self._texts = TextIndex(self._tree, tokenizer, vocabulary or Vocabulary.from_tokenizer(tokenizer))

    def lookup(self, text: str, add_special_tokens: bool = False) -> Lookup:
        """The longest recorded start of a text, such as a rendered chat, and the rest of it newly encoded."""
        if self._texts is None:
            raise InputError("this trie knows no tokenizer; call index_text(tokenizer) before anything is collected")
        usual = self._texts.encode(text, add_special_tokens)
        with self._lock:
            found = self._texts.find(usual)
            ids, key = np.array(found.rest, np.int64), self._texts.newest_key(found.node) if found.tokens else None
            arrays: list[Any] = [ids, *(np.full(len(ids), fill, kind) for fill, kind in _CONTEXT_VALUES)]
            if key is not None:
                stored: list[Any] = list(self._stored(self._use(key)))
                arrays = [np.append(old[: found.tokens], new) for old, new in zip(stored, arrays, strict=True)]
        return Lookup._make([*arrays, found.tokens, key, found.ambiguous, found.lost])

    def remove(self, key: int) -> None:
        with self._lock:
            if self._use(key).pins:
                raise InputError(f"trajectory {key} is pinned; unpin it first")
            self._drop(key)

    def pin(self, key: int) -> None:
        """Shields a trajectory from eviction and collection until it is unpinned as many times."""
        with self._lock:
            self._pin(key)

    def unpin(self, key: int, remove: bool = False, lost: bool = False) -> None:
        """With `remove`, also drops the trajectory unless it has other pins. With `lost`, `lookup` says so."""
        with self._lock:
            record = self._use(key)
            if not record.pins:
                raise InputError(f"trajectory {key} is not pinned")
            record.pins -= 1
            if not record.pins:
                self._loose[key] = self._pinned.pop(key)
                self._tree.pin(record.node, -1)
                self._pinned_weight -= record.weight
                if remove:
                    self._drop(key, lost)

    @contextmanager
    def pinned(self, key: int) -> Iterator[None]:
        self.pin(key)
        try:
            yield
        finally:
            self.unpin(key)

    def collect(self, current_version: int) -> int:
        """Drops the unpinned trajectories that have a token older than the last `keep_versions` versions.

        Returns how many were dropped.
        """
        if not is_count(current_version, 0):
            raise InputError(f"a version is a whole number from 0, not {current_version!r}")
        with self._lock:
            stale = [
                key for key, record in self._loose.items() if record.version <= current_version - self.keep_versions
            ]
            for key in stale:
                self._drop(key, lost=True)
            self._collected += len(stale)
            return len(stale)

    def stats(self) -> TrieStats:
        with self._lock:
            records, tree = [*self._loose.values(), *self._pinned.values()], self._tree
            by_version: Counter[int] = Counter()
            for record in records:
                if record.versions is None:
                    by_version[record.version] += record.length - record.context
                else:
                    by_version.update(np.frombuffer(record.versions, np.int32).tolist())
            total = sum(record.length for record in records)
            return TrieStats(
                trajectories=len(records),
                pinned=len(self._pinned),
                nodes=tree.nodes,
                tokens=tree.tokens,
                total_tokens=total,
                sharing=total / tree.tokens if tree.tokens else 1.0,
                hit_rate=self._hit / max(self._asked, 1),
                tokens_by_version={v: n for v, n in sorted(by_version.items()) if v != NO_VERSION and n},
                evicted=self._evicted,
                collected=self._collected,
            )

    def dump(self, decode: Callable[[list[int]], str] | None = None, max_lines: int = 200) -> str:
        """The tree, a line an edge, with the trajectories that end there. `decode` may be `tokenizer.decode`."""
        with self._lock:
            lines = []
            for depth, node in islice(self._tree.walk(), max_lines):
                ids = np.frombuffer(node.edge, np.int32).tolist()
                spelt = [token for token in ids if token >= 0]  # the others are images' keys
                shown = (repr(decode(spelt)) if decode else str(spelt)) + " with an image" * (len(spelt) < len(ids))
                shown = shown if len(shown) <= 80 else f"{shown[:48]} ... {shown[-27:]}"
                records = [(key, self._pinned.get(key) or self._loose[key]) for key in sorted(node.keys or ())[:16]]
                ends = [f"#{key} v{record.version}{' pinned' * bool(record.pins)}" for key, record in records]
                ends += ["..."] * (len(node.keys or ()) > len(ends))
                lines.append(f"{'  ' * depth}{shown} ({len(ids)} tokens){' <- ' * bool(ends)}{', '.join(ends)}")
            if self._tree.nodes > max_lines:
                lines.append(f"... and {self._tree.nodes - max_lines} more edges")
            return "\n".join(lines)

    def _use(self, key: int) -> Record:
        if key in self._loose:
            self._loose.move_to_end(key)
            return self._loose[key]
        if key not in self._pinned:
            raise KeyError(f"trajectory {key} is not in the trie: it was collected, evicted or removed, or never there")
        return self._pinned[key]

    def _pin(self, key: int) -> None:
        record = self._use(key)
        if not record.pins:
            self._pinned[key] = self._loose.pop(key)
            self._tree.pin(record.node, 1)
            self._pinned_weight += record.weight
        record.pins += 1

    def _stored(self, record: Record) -> Stored:
        ids = np.frombuffer(self._tree.read(record.node), np.int32).astype(np.int64)
        if record.images:
            ids[ids < 0] = record.images[0].token
        return Stored(ids, *record.arrays())

    def _drop(self, key: int, lost: bool = False) -> None:
        record = self._loose.pop(key)
        if lost and self._texts:
            self._texts.remember(record.node, record.arrays()[2])
        self._tree.remove(record.node, key)
        self._weight -= record.weight


def _as_bytes(token_ids: ArrayLike, images: Sequence[ShownImage]) -> bytes:
    ids = np.asarray(token_ids)
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or not 0 <= np.bitwise_or.reduce(ids) < INT32_LIMIT)):
        raise InputError("token ids must be a flat sequence of whole numbers from 0 to 2**31 - 1")
    if images:
        keys = prefix_keys(ids, images)
        ids = np.where(keys < 0, keys >> 32, keys)
    return ids.astype(np.int32).tobytes()
