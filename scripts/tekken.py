"""The 131,072-token vocabulary that the mistral-common wheel ships, as a transformers tokenizer."""

import json
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any


def load_tekken() -> Any:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    path = distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json")
    tekken = json.loads(Path(str(path)).read_text(encoding="utf-8"))
    config = tekken["config"]
    entries = tekken["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    special = ["</s>", *(f"<special_{i}>" for i in range(1, config["default_num_special_tokens"]))]
    with tempfile.TemporaryDirectory() as folder:
        ranks = Path(folder, "tekken.tiktoken")
        ranks.write_text("".join(f"{entry['token_bytes']} {entry['rank']}\n" for entry in entries))
        converted = TikTokenConverter(str(ranks), pattern=config["pattern"], extra_special_tokens=special).converted()
    return PreTrainedTokenizerFast(tokenizer_object=converted, eos_token="</s>")
