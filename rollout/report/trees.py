"""A group as a tree of tokens, which branches where its samples part."""

from __future__ import annotations

import codecs
import json
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollout.constraints import Constraint, Vocabulary
from rollout.constraints.automaton import MAX_BUDGET
from rollout.errors import BudgetError, ConstraintError, InputError
from rollout.images.decoding import data_url, thumbnail
from rollout.outcomes import outcomes
from rollout.radix import common_prefix
from rollout.types import Result, Source, Trajectory, Turn

MAX_SAMPLES = 32  # trajectories drawn of one group
_MAX_TURN, _MAX_CONTEXT = 2000, 4000  # tokens and characters; the middle of anything longer is left out
_MAX_IMAGES, _IMAGE_SIDE = 8, 320
_PICTURES = {code: chr(0x2400 + code) for code in range(32)} | {9: "\t", 10: "↵\n", 127: "␡"}

logger = logging.getLogger(__name__)


def visible(text: object) -> str:
    """With a sign for each control character, which a browser would hide or drop."""
    return str(text).translate(_PICTURES)


class Token(NamedTuple):
    """One of the model's tokens, or a whole stretch of context."""

    text: str
    kind: str  # "context", "sampled", "forced" or "gap"
    id: int = -1  # of a stretch of context, a hash
    version: int = -1
    logprob: float = 0.0
    narrowed: bool = False  # the budget masked some of what could have come here
    takeover: bool = False

    @property
    def shade(self) -> str:
        rarity = sum(math.exp(self.logprob) < level for level in (0.9, 0.5, 0.1, 0.01))
        return f"p{rarity}" if self.kind == "sampled" else self.kind


class Node(NamedTuple):
    tokens: list[Token]
    ends: dict[tuple[Any, ...], list[int]]  # the samples that end here, by how they fared
    children: list[Node]
    weight: int  # of the trajectories that pass through


class Group(NamedTuple):
    place: int  # among the prompts
    task_id: str
    reason: str
    preview: str
    prompt: str
    images: list[str]  # small copies, as data URLs
    rewards: list[float]
    samples: int
    cut: int
    failed: int
    hidden: int
    tree: Node
    size: int  # of the tree, in tokens


class Grower:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def group(self, result: Result, reason: str) -> Group:
        drawn, samples = result.group[:MAX_SAMPLES], outcomes(result.group)
        vocabulary = Vocabulary.from_tokenizer(self._tokenizer, drawn[0].end_token_ids)
        shared = min(min(t.spans[0].start, common_prefix(t.token_ids, drawn[0].token_ids)) for t in drawn)
        for t in drawn:
            last = t.token_ids[t.spans[-1].start : t.spans[-1].stop].tolist()
            if t.token_ids.max() >= vocabulary.size or vocabulary.text(last) != t.text:
                raise InputError(f"task {t.task_id} was not sampled with this tokenizer: its ids spell another text")
        paths = [(list(_tokens(t, shared, vocabulary)), t) for t in drawn]
        prompt, tree = _context(drawn[0], 0, shared, vocabulary).text, _grow(paths, 0)
        return Group(
            place=result.index,
            task_id=result.task_id,
            reason=reason,
            preview=" ".join(_question(result.task.prompt, prompt)[:400].split()),
            prompt=prompt,
            images=[data_url(thumbnail(shown.image, _IMAGE_SIDE)) for shown in drawn[0].images[:_MAX_IMAGES]],
            rewards=[sample.reward for sample in samples if sample.reward is not None],
            samples=len(samples),
            cut=sum(sample.cut for sample in samples),
            failed=sum(sample.failed for sample in samples),
            hidden=len(result.group) - len(drawn),
            tree=tree,
            size=_size(tree),
        )


def _question(prompt: Any, rendered: str) -> str:
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    content = last.get("content") if isinstance(last, dict) else None
    if isinstance(content, list):
        return " ".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else rendered


def _size(node: Node) -> int:
    return len(node.tokens) + sum(map(_size, node.children))


def _grow(paths: list[tuple[list[Token], Trajectory]], at: int) -> Node:
    """The paths agree before `at`. Each call below has fewer of them, which bounds the depth."""
    tokens = []
    while len(branches := _branches(paths, at)) == 1 and None not in branches:
        tokens.append(max((path[at] for path, _ in paths), key=lambda token: token.takeover))
        at += 1
    ends: dict[tuple[Any, ...], list[int]] = {}
    for _, t in branches.pop(None, []):
        parts = ", ".join(f"{name} {value}" for name, value in t.rewards.items())
        ends.setdefault((t.reward, t.error, t.finish_reason, parts), []).append(t.sample)
    children = sorted((_grow(branch, at) for branch in branches.values()), key=lambda node: -node.weight)
    return Node(tokens, ends, children, len(paths))


def _branches(paths: list[tuple[list[Token], Trajectory]], at: int) -> dict[Any, list[tuple[list[Token], Trajectory]]]:
    """The same token in another role, or from other weights, is another branch. Paths that have ended are at None."""
    found: dict[Any, list[tuple[list[Token], Trajectory]]] = {}
    for path, t in paths:
        found.setdefault(path[at][:4] if at < len(path) else None, []).append((path, t))
    return found


def _tokens(t: Trajectory, at: int, vocabulary: Vocabulary) -> Iterator[Token]:
    for turn in t.spans:
        if at < turn.start:
            yield _context(t, at, turn.start, vocabulary)
        yield from _turn(t, turn, vocabulary)
        at = turn.stop
    if at < len(t.token_ids):
        yield _context(t, at, len(t.token_ids), vocabulary)


def _context(t: Trajectory, start: int, stop: int, vocabulary: Vocabulary) -> Token:
    ids = t.token_ids[start:stop].tolist()
    text = b"".join(map(vocabulary.spelling, ids)).decode(errors="replace")
    if (extra := len(text) - _MAX_CONTEXT) > 0:
        text = f"{text[: _MAX_CONTEXT // 2]} [… {extra:,} characters …] {text[-_MAX_CONTEXT // 2 :]}"
    return Token(text, "context", hash(tuple(ids)))


def _turn(t: Trajectory, turn: Turn, vocabulary: Vocabulary) -> list[Token]:
    ids, logprobs, versions, sources = (
        values[turn.start : turn.stop].tolist() for values in (t.token_ids, t.logprobs, t.versions, t.sources)
    )
    try:
        left = _choices_left(ids, turn, vocabulary)
    except (BudgetError, ConstraintError) as error:  # a run keeps an invalid output, marked as failed
        logger.warning("task %s, sample %s is drawn without the budget's marks: %s", t.task_id, t.sample, error)
        left = [1.0] * len(ids)
    narrowed = [at for at, share in enumerate(left) if share < 1] if turn.finish_reason == "budget" else []
    takeover = next((at for at in narrowed if left[at] <= 0.5), min(narrowed, default=None))
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # a character goes to the token that ends it
    kinds = [Source(source).name.lower() for source in sources]
    tokens = [
        Token(decode(vocabulary.spelling(i)), kinds[at], i, versions[at], logprobs[at], left[at] < 1, at == takeover)
        for at, i in enumerate(ids)
    ]
    if (extra := len(tokens) - _MAX_TURN) > 0:
        middle = slice(_MAX_TURN // 2, -_MAX_TURN // 2)
        marked = any(token.takeover for token in tokens[middle])
        tokens[middle] = [Token(f"… {extra:,} tokens …", "gap", hash(tuple(ids[middle])), takeover=marked)]
    return tokens


def _choices_left(ids: list[int], turn: Turn, vocabulary: Vocabulary) -> list[float]:
    """At each token, the share of the constraint's choices that the budget left."""
    free = turn.constraint
    if free.exact_length:
        free = Constraint.from_json(json.loads(free.to_json()) | {"exact_length": False})
    tight, loose = turn.constraint.compile(vocabulary).start(turn.budget), free.compile(vocabulary).start(MAX_BUDGET)
    shares = []
    for token in ids:
        shares.append(tight.mask.count / max(loose.mask.count, 1))
        tight.advance(token)
        loose.advance(token)
    return shares
