"""Finds text in a tree of token ids. It holds no tokens, only hashes of the texts that the tree has lost."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from hashlib import blake2b
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.prompts import encode_text
from rollout.radix import WIDTH, Node, RadixTree
from rollout.types import NO_VERSION

if TYPE_CHECKING:
    from rollout.constraints import Vocabulary

MAX_REMEMBERED = 100_000  # lost turns
_END = b"\xff"  # spells every end token, since a template may close a turn with another than was sampled


class Found(NamedTuple):
    node: Node  # on whose edge the match ends
    tokens: int
    rest: list[int]  # the ids of the text after it
    ambiguous: bool
    lost: bool


class TextIndex:
    """Not thread-safe: the trie calls it under its lock."""

    def __init__(self, tree: RadixTree, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tree, self._tokenizer, self._vocabulary = tree, tokenizer, vocabulary
        self._lost: OrderedDict[bytes, int] = OrderedDict()  # from a text's hash to its size, the oldest first
        self._lost_sizes: Counter[int] = Counter()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_text(text, self._tokenizer, add_special_tokens)

    def find(self, usual: list[int]) -> Found:
        """The longest stored start of what these ids spell, however it is split into tokens there."""
        data, limit = self._spell(usual), None
        bounds = list(accumulate((len(self._spellings.get(token, b"")) for token in usual), initial=0))
        while True:
            reached = list(self._walk(data[:limit]))
            size = max(size for size, _, _ in reached)
            following = bisect_left(bounds, size)
            piece = data[size : bounds[following]]  # what is left of a usual token
            if not piece:
                between = []
                break
            if self._vocabulary.tokens[usual[following - 1]] and (split := self._vocabulary.usual_split(piece)):
                between = split
                break
            limit = bounds[bisect_right(bounds, size) - 1]  # it ends inside a character or a special token's name
        best = [(node, tokens) for length, tokens, node in reached if length == size]
        node, tokens = max(best, key=lambda match: self.newest_key(match[0]))
        return Found(node, tokens, between + usual[following:], len(best) > 1, self._was_longer(data, size))

    @staticmethod
    def newest_key(node: Node) -> int:
        """The newest sequence that ends at the node, or else at the first such node on its latest branch."""
        return max(node.first_end().keys or (-1,))

    def remember(self, node: Node, versions: NDArray[np.int32]) -> None:
        """Notes the text up to the end of each completion of a sequence that is about to be dropped."""
        ids, generated = np.frombuffer(self._tree.read(node), np.int32).tolist(), versions != NO_VERSION
        hashed, size, start = blake2b(digest_size=8), 0, 0
        for stop in (np.flatnonzero(generated & ~np.append(generated[1:], False)) + 1).tolist():
            hashed.update(piece := self._spell(ids[start:stop]))
            size, start = size + len(piece), stop
            if (digest := hashed.digest()) not in self._lost:
                self._lost[digest] = size
                self._lost_sizes[size] += 1
        while len(self._lost) > MAX_REMEMBERED:
            size = self._lost.popitem(last=False)[1]
            self._lost_sizes[size] -= 1
            if not self._lost_sizes[size]:
                del self._lost_sizes[size]

    def _was_longer(self, data: bytes, matched: int) -> bool:
        hashed, start = blake2b(digest_size=8), 0
        for size in sorted(size for size in self._lost_sizes if matched < size <= len(data)):
            hashed.update(data[start:size])
            start = size
            if hashed.digest() in self._lost:
                return True
        return False

    def _walk(self, data: bytes) -> Iterator[tuple[int, int, Node]]:
        """The bytes and tokens matched at the end of each edge that spells a part of `data`, or where it stops to."""
        stack = [(0, 0, self._tree.root)]
        while stack:
            at, tokens, node = stack.pop()
            ids = np.frombuffer(node.edge, np.int32).tolist()
            for token in ids:
                if not (piece := self._spellings.get(token)) or not data.startswith(piece, at):
                    break
                at, tokens = at + len(piece), tokens + 1
            else:
                for stop in range(at + 1, min(at + self._longest, len(data)) + 1) if node.children else ():
                    for first in self._spelled_as.get(data[at:stop], ()):
                        if child := (node.children or {}).get(first):
                            stack.append((at, tokens, child))
            yield at, tokens, node

    def _spell(self, ids: Iterable[int]) -> bytes:
        return b"".join(filter(None, map(self._spellings.get, ids)))

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        spellings = dict(enumerate(map(self._vocabulary.spelling, range(self._vocabulary.size))))
        # A placeholder is stored under its image's key, which has no spelling, so no text matches past an image.
        spellings |= {token: name.encode() for name, token in self._vocabulary.image_tokens.items()}
        return spellings | dict.fromkeys(self._vocabulary.end_token_ids, _END)

    @cached_property
    def _spelled_as(self) -> dict[bytes, list[bytes]]:
        """The tokens of each spelling, as the tree's keys."""
        keys, tokens = np.arange(self._vocabulary.size, dtype=np.int32).tobytes(), dict[bytes, list[bytes]]()
        for token, spelling in self._spellings.items():
            tokens.setdefault(spelling, []).append(keys[WIDTH * token : WIDTH * (token + 1)])
        return tokens

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._spelled_as))
