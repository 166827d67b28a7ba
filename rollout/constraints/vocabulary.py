"""What each token id spells, which ids end a completion, and how the tokenizer splits a text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from rollout.errors import ModelError

MAX_TOKEN_BYTES = 1024
IMAGE_TOKEN = re.compile(r"<(image|fake_token_around_image|global-img|row_\d+_col_\d+)>")


class Vocabulary:
    """Token ids as bytes.

    `tokens[i]` is empty for an id that spells no text: a special token, or padding of the output layer.
    `image_tokens` are kept apart from `special_tokens`, and have no spelling, so no constraint can allow one.
    `encode` gives the usual split of a text; without it, every split of fixed text is allowed.
    """

    def __init__(
        self,
        tokens: Sequence[bytes],
        end_token_ids: Iterable[int],
        special_tokens: Mapping[str, int] | None = None,
        encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        self.size = len(tokens)
        self.end_token_ids = tuple(sorted(set(end_token_ids)))
        if not self.end_token_ids:
            raise ModelError("no end token is known: set the tokenizer's eos_token, or pass end_token_ids")
        if self.end_token_ids[0] < 0 or self.end_token_ids[-1] >= self.size:
            raise ModelError(f"end tokens {self.end_token_ids} are not all among the {self.size} token ids")
        self.tokens = list(tokens)
        for token in self.end_token_ids:
            self.tokens[token] = b""
        if max(map(len, self.tokens)) > MAX_TOKEN_BYTES:
            raise ModelError(f"the vocabulary has a token of more than {MAX_TOKEN_BYTES} bytes")
        named = {name: i for name, i in (special_tokens or {}).items() if i < self.size}
        self.image_tokens = {name: i for name, i in named.items() if IMAGE_TOKEN.fullmatch(name)}
        self.special_tokens = {name: i for name, i in named.items() if name not in self.image_tokens}
        self._names = {i: name.encode() for name, i in self.special_tokens.items()}
        self._encode = encode
        self.index: Any = None  # the engine's caches, which live as long as the vocabulary

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, end_token_ids: Iterable[int] = (), size: int | None = None) -> Vocabulary:
        """The vocabulary of a transformers tokenizer, cached while the tokenizer is unchanged.

        The end tokens are the tokenizer's own, the one that closes a turn in its chat template, and
        `end_token_ids`. `size` is the width of the model's output layer.
        """
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(
                f"{type(tokenizer).__name__} is not backed by the `tokenizers` library; "
                "load it with transformers.PreTrainedTokenizerFast"
            )
        revision = (len(tokenizer), tokenizer.eos_token, str(tokenizer.chat_template))
        if _READ.get(tokenizer, (None,))[0] != revision:
            _READ[tokenizer] = (revision, _Reading(tokenizer))
        return _READ[tokenizer][1].vocabulary(end_token_ids, size)

    @classmethod
    def for_model(cls, tokenizer: Any, model: Any) -> Vocabulary:
        """As `from_tokenizer`, with the model's width and the end tokens of its generation config."""
        ends = model.generation_config.eos_token_id
        ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
        size = model.config.get_text_config().vocab_size
        return cls.from_tokenizer(tokenizer, [end for end in ends if 0 <= end < size], size)

    def spelling(self, token: int) -> bytes:
        """A token's bytes, or a special token's name."""
        return self.tokens[token] or self._names.get(token, b"")

    def text(self, completion: Sequence[int]) -> str:
        """What a finished completion adds to its prompt, without the end token."""
        return b"".join(map(self.spelling, completion[:-1])).decode(errors="replace")

    def usual_split(self, data: bytes) -> list[int] | None:
        """The tokenizer's own ids for `data` in the middle of a text, or None if they would not spell it."""
        try:
            string = data.decode()
        except UnicodeDecodeError:
            return None
        # SentencePiece puts a space before a text. A line break in front takes that space, and is dropped.
        for lead in ("", "\n") if self._encode else ():
            ids = self._encode(lead + string)  # type: ignore[misc]
            pieces = [self.tokens[i] if i < self.size else b"" for i in ids]
            extra = sum(map(len, pieces)) - len(data)
            while lead and extra > 0:
                extra -= len(pieces.pop(0))
            if all(pieces) and b"".join(pieces) == data:
                return ids[len(ids) - len(pieces) :]
        return None


class _Reading:
    """One tokenizer, read once, and the vocabularies made from it."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        # A private copy: transformers sets truncation and padding on the original at every call.
        self.splitter = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.splitter.no_truncation()
        self.splitter.no_padding()
        self.splitter.encode_special_tokens = True

        spell = _piece_reader(self.splitter)
        pieces = self.splitter.get_vocab()
        added = self.splitter.get_added_tokens_decoder()
        special = {i for i, token in added.items() if token.special or IMAGE_TOKEN.fullmatch(token.content)}
        special.update(tokenizer.all_special_ids)
        self.special_tokens = {piece: i for piece, i in pieces.items() if i in special}
        self.tokens = [b""] * (max(pieces.values()) + 1)
        for piece, i in pieces.items():
            if i not in special:
                self.tokens[i] = spell(piece, i in added)
        self.ends: set[Any] = {tokenizer.eos_token_id, _turn_closer(tokenizer, self.special_tokens)} - {None}
        self.made: dict[tuple[frozenset[int], int], Vocabulary] = {}

    def vocabulary(self, more_ends: Iterable[int], size: int | None) -> Vocabulary:
        ends, size = frozenset(self.ends).union(more_ends), size or len(self.tokens)
        if (ends, size) not in self.made:
            tokens = self.tokens[:size] + [b""] * (size - len(self.tokens))
            self.made[ends, size] = Vocabulary(tokens, ends, self.special_tokens, self.encode)
        return self.made[ends, size]

    def encode(self, string: str) -> list[int]:
        ids: list[int] = self.splitter.encode(string, add_special_tokens=False).ids
        return ids


_READ: WeakKeyDictionary[Any, tuple[object, _Reading]] = WeakKeyDictionary()


def _piece_reader(splitter: Any) -> Callable[[str, bool], bytes]:
    """A function from a vocabulary entry, and whether it is an added token, to its bytes."""
    decoder = json.loads(splitter.decoder.__getstate__()) if splitter.decoder else {"decoders": []}
    stages = decoder.get("decoders", [decoder])
    kinds = {stage["type"] for stage in stages}
    affixes = any(getattr(splitter.model, name, None) for name in ("continuing_subword_prefix", "end_of_word_suffix"))
    if affixes or kinds - {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "Fuse", "Strip"}:
        raise ModelError(
            f"the tokenizer's pieces do not each stand for fixed bytes (decoders: {sorted(kinds)}); "
            "byte-level and SentencePiece vocabularies are supported"
        )
    if "ByteLevel" in kinds or type(splitter.pre_tokenizer).__name__ == "ByteLevel":
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        latin = {ord(shown): byte for byte, shown in bytes_to_unicode().items()}
        alphabet = set(map(chr, latin))
        return lambda piece, added: (
            piece.translate(latin).encode("latin-1") if not added and alphabet.issuperset(piece) else piece.encode()
        )
    swaps = [(stage["replacement"], " ") for stage in stages if stage["type"] == "Metaspace"]
    swaps += [(stage["pattern"]["String"], stage["content"]) for stage in stages if stage["type"] == "Replace"]

    def spell(piece: str, _added: bool) -> bytes:
        if "ByteFallback" in kinds and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        for old, new in swaps:
            piece = piece.replace(old, new)
        return piece.encode()

    return spell


def _turn_closer(tokenizer: Any, special_tokens: Mapping[str, int]) -> int | None:
    """The special token that the chat template puts right after an assistant's answer."""
    if not tokenizer.chat_template:
        return None
    from jinja2 import TemplateError

    for parts in (False, True):  # some vision-language models' templates show only a content that is a list
        said = {"user": "Ping?", "assistant": "Pong!"}
        chat = [{"role": r, "content": [{"type": "text", "text": text}] if parts else text} for r, text in said.items()]
        try:
            _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).partition("Pong!")
        except (TemplateError, TypeError):  # a template may insist on other roles or variables
            continue
        if found:
            names = [name for name in special_tokens if after.lstrip().startswith(name)]
            return special_tokens[max(names, key=len)] if names else None
    return None
