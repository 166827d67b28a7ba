"""Loads a tokenizer without its model, and tells it from others."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rollout.constraints import Vocabulary
from rollout.errors import loading


def load_tokenizer(name: str | Path, revision: str | None, hint: str = "") -> Any:
    # This imports torch. But a plainer loader can split text differently, and the masks depend on the split.
    from transformers import AutoTokenizer

    with loading(f"the tokenizer of {name}{hint}"):
        return AutoTokenizer.from_pretrained(name, revision=revision)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def tokens_digest(vocabulary: Vocabulary) -> str:
    return digest([vocabulary.spelling(token).hex() for token in range(vocabulary.size)])
