"""A schema document as linked nodes: where each stands, which draft it follows, and where its references lead."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from rollout.errors import ConstraintError

_SPECIFICATIONS = {4: DRAFT4, 6: DRAFT6, 7: DRAFT7, 2019: DRAFT201909, 2020: DRAFT202012}
_DRAFT_NAMES = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "draft/2019-09": 2019}


class Node:
    """One schema or subschema. Equal nodes are the same object."""

    __slots__ = ("_nodes", "_resolver", "draft", "pointer", "schema")

    def __init__(self, schema: Any, pointer: str, draft: int, resolver: Any, nodes: dict[int, Node]) -> None:
        if not isinstance(schema, dict | bool):
            raise ConstraintError(f"the schema at {pointer} must be an object or a boolean, not {schema!r:.60}")
        self.schema: Any = schema
        self.pointer, self.draft = pointer, draft
        self._resolver, self._nodes = resolver, nodes
        if draft == 3:
            raise self.error("$schema", "draft 3 is not supported")

    @classmethod
    def root(cls, schema: Any) -> Node:
        """The root of a document that shares no object between two places, as json.loads makes it."""
        from jsonschema_specifications import REGISTRY  # the metaschemas; nothing is ever fetched

        node = cls(schema, "#", _draft(schema, 2020), None, {})
        registry: Registry[Any] = REGISTRY
        try:
            node._resolver = registry.resolver_with_root(_SPECIFICATIONS[node.draft].create_resource(schema))
        except (AttributeError, TypeError, ValueError):
            raise node.error("$id", "it must be a URI") from None
        node._nodes[id(schema)] = node
        return node

    def error(self, keyword: str, reason: str) -> ConstraintError:
        return ConstraintError(self.note(keyword, reason))

    def note(self, keyword: str, reason: str) -> str:
        return f'"{keyword}" at {self.pointer}/{keyword}: {reason}'

    def child(self, *path: str | int) -> Node:
        schema = self.schema
        for step in path:
            schema = schema[step]
        if isinstance(schema, dict) and id(schema) in self._nodes:
            return self._nodes[id(schema)]
        resolver, draft = self._resolver, self.draft
        if isinstance(schema, dict) and isinstance(schema.get("id" if draft == 4 else "$id"), str):
            draft = _draft(schema, draft)
            try:
                resolver = resolver.in_subresource(_SPECIFICATIONS.get(draft, DRAFT4).create_resource(schema))
            except ValueError as error:
                raise self.error("/".join(map(str, (*path, "$id"))), f"it is not a URI ({error})") from None
        steps = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
        return self._node(schema, self.pointer + steps, draft, resolver)

    def target(self, keyword: str) -> Node:
        """The node that a reference leads to."""
        reference = self.schema[keyword]
        try:
            found = self._resolver.lookup(reference)
        except Unresolvable:
            raise self.error(keyword, f"{reference!r} is not in this document, and nothing is fetched") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise self.error(
                keyword, f"{reference!r} cannot be followed through a malformed schema ({error})"
            ) from None
        return self._node(found.contents, unquote(reference), _draft(found.contents, self.draft), found.resolver)

    def made_up(self, schema: Any) -> Node:
        """A schema without references that stands for a keyword of this one."""
        return self._node(schema, self.pointer, 2020, self._resolver)

    def _node(self, schema: Any, pointer: str, draft: int, resolver: Any) -> Node:
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = Node(schema, pointer, draft, resolver, self._nodes)
        return self._nodes[id(schema)]


def _draft(schema: Any, default: int) -> int:
    declared = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(declared, str):
        return default
    return next((draft for name, draft in _DRAFT_NAMES.items() if name in declared), 2020)
