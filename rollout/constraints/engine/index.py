"""Everything that is computed once for a vocabulary and shared by its automata."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from cachetools import LRUCache

from rollout.constraints.engine.fixed_text import FixedText
from rollout.constraints.engine.lexemes import Scanner
from rollout.constraints.engine.masks import Masks
from rollout.constraints.engine.tails import TailTable
from rollout.constraints.vocabulary import Vocabulary

MAX_CACHED_AUTOMATA = 256

# An unfinished UTF-8 sequence or JSON escape at the end of a token.
_UNFINISHED = re.compile(rb"(?:[\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2}|\\|\\u[0-9a-fA-F]{0,3})\Z")
_creation = threading.Lock()


class Index:
    @staticmethod
    def of(vocabulary: Vocabulary) -> Index:
        with _creation:
            if vocabulary.index is None:
                vocabulary.index = Index(vocabulary)
            return vocabulary.index

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.lock = threading.RLock()  # held whenever a cache here or in an automaton is filled
        self.table = table = TailTable(vocabulary.tokens)
        self.scanner = Scanner(table)
        self.masks = Masks(vocabulary.size, table.token_ids)
        # The tokens that stop inside a character.
        suspects = ((i, token) for i, token in enumerate(vocabulary.tokens) if not token.isascii() or 0x5C in token)
        ids = [i for i, token in suspects if _UNFINISHED.search(token[-5:])]
        self.unfinished_ids, self.unfinished = frozenset(ids), self.masks.of(np.array(ids, np.int32), [])
        self.shared: Any = None  # the distances of the terms that many grammars contain
        self.grown_kb = 0  # by the automata, since their cache was last emptied
        self.automata: LRUCache[str, Any] = LRUCache(MAX_CACHED_AUTOMATA)
        self.fixed: Callable[[bytes], FixedText] = lru_cache(maxsize=8192)(
            lambda data: FixedText(data, vocabulary, table)
        )
