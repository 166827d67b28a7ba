"""A radix tree over token ids. It stores sequences, and knows nothing about what they mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

WIDTH = 4  # bytes in a token id; sequences are the bytes of int32 arrays


def common_prefix(left: NDArray[np.int64], right: NDArray[np.int64]) -> int:
    """How many tokens two sequences share at their start."""
    size = min(len(left), len(right))
    return int(np.append(left[:size] != right[:size], True).argmax())


class Node:
    __slots__ = ("children", "edge", "keys", "parent", "pins")

    def __init__(self, edge: bytes, parent: Node | None, pins: int = 0) -> None:
        self.edge, self.parent = edge, parent
        self.children: dict[bytes, Node] | None = None  # by the first token of their edges
        self.keys: set[int] | None = None  # the sequences that end here
        self.pins = pins  # pinned sequences that pass through or end here

    def first_end(self) -> Node:
        """Itself if a sequence ends here, or else the first such node on its latest branch."""
        node = self
        while not node.keys and node.children:
            node = next(reversed(node.children.values()))
        return node


class RadixTree:
    """A node stays the end of its sequences through every split and merge, so callers may hold on to it."""

    def __init__(self) -> None:
        self.root = Node(b"", None)
        self.nodes = self.tokens = self.pinned_tokens = 0

    def find(self, data: bytes) -> tuple[Node, int, int]:
        """The last node that `data` enters, the bytes matched on its edge, and the bytes matched in all."""
        node, at = self.root, 0
        while node.children and (child := node.children.get(data[at : at + WIDTH])):
            if not data.startswith(child.edge, at):
                size = min(len(child.edge), len(data) - at) // WIDTH
                differs = np.frombuffer(child.edge, np.int32, size) != np.frombuffer(data, np.int32, size, at)
                shared = WIDTH * (int(differs.argmax()) or size)  # the first token is equal, so 0 means none differs
                return child, shared, at + shared
            node, at = child, at + len(child.edge)
        return node, len(node.edge), at

    def add(self, data: bytes, key: int, found: tuple[Node, int, int]) -> Node:
        """Stores `data` under `key`, given what `find` said of it. Returns the node where it ends."""
        node, shared, at = found
        if shared < len(node.edge):
            upper = self._attach(Node(node.edge[:shared], node.parent, node.pins))
            node.edge, node.parent = node.edge[shared:], upper
            self._attach(node)
            node, self.nodes = upper, self.nodes + 1
        if at < len(data):
            node = self._attach(Node(data[at:], node))
            self.nodes, self.tokens = self.nodes + 1, self.tokens + len(node.edge) // WIDTH
        if node.keys is None:
            node.keys = set()
        node.keys.add(key)
        return node

    def remove(self, node: Node, key: int) -> None:
        """Drops a sequence that is not pinned, and all tokens that it alone held."""
        assert node.keys is not None
        node.keys.remove(key)
        while node.parent is not None and not node.keys and len(node.children or ()) < 2:
            self.nodes -= 1
            if node.children:
                (child,) = node.children.values()
                child.edge, child.parent = node.edge + child.edge, node.parent
                self._attach(child)
                return
            assert node.parent.children is not None
            del node.parent.children[node.edge[:WIDTH]]
            node, self.tokens = node.parent, self.tokens - len(node.edge) // WIDTH

    def pin(self, node: Node, change: int) -> None:
        for step in self.path(node):
            self.pinned_tokens += (bool(step.pins + change) - bool(step.pins)) * len(step.edge) // WIDTH
            step.pins += change

    def pinned_prefix(self, found: tuple[Node, int, int]) -> int:
        """How many of the tokens that `find` matched are pinned."""
        node, shared, _ = found
        return sum(shared if step is node else len(step.edge) for step in self.path(node) if step.pins) // WIDTH

    def read(self, node: Node) -> bytes:
        return b"".join([step.edge for step in self.path(node)][::-1])

    def walk(self) -> Iterator[tuple[int, Node]]:
        """Every node below the root, with its depth, parents first."""
        stack = [(-1, self.root)]
        while stack:
            depth, node = stack.pop()
            if depth >= 0:
                yield depth, node
            stack += [(depth + 1, child) for child in reversed((node.children or {}).values())]

    @staticmethod
    def path(node: Node) -> Iterator[Node]:
        while node.parent is not None:
            yield node
            node = node.parent

    @staticmethod
    def _attach(node: Node) -> Node:
        assert node.parent is not None
        if node.parent.children is None:
            node.parent.children = {}
        node.parent.children[node.edge[:WIDTH]] = node
        return node
