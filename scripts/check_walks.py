"""Random walks over the masks of a file of schemas, each judged by `jsonschema`.

    python scripts/check_walks.py SCHEMAS.jsonl[.gz] [--model NAME]

Each schema is walked at its least budget, at one more and at 64 more. The default vocabulary has 131k tokens.
"""

import argparse
import gzip
import json
import random
import sys
from collections import Counter
from pathlib import Path

from tekken import load_tekken
from transformers import AutoTokenizer

from rollout import ConstraintError, JsonSchema

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import strict_loads, validator, walked_text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas")
    parser.add_argument("--model", help="use this model's tokenizer")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model) if options.model else load_tekken()
    counts, rng = Counter(), random.Random(0)
    with (gzip.open if options.schemas.endswith(".gz") else open)(options.schemas, "rt", encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            schema = json.loads(line)["schema"]
            try:
                automaton = JsonSchema(schema).compile(tokenizer)
            except ConstraintError:
                counts["schemas refused"] += 1
                continue
            for slack in (0, 1, 64):
                text = walked_text(automaton, automaton.min_tokens + slack, rng)
                try:
                    verdict = "valid" if validator(schema).is_valid(strict_loads(text)) else "invalid"
                except Exception as error:  # a duplicate key, or a schema that jsonschema cannot run
                    verdict = "invalid" if isinstance(error, ValueError) else f"not judged ({type(error).__name__})"
                counts[f"walks {verdict}"] += 1
                if verdict != "valid":
                    print(f"line {number}, {verdict}: {text!r:.300}")
    print(dict(counts))
    return 1 if counts["walks invalid"] else 0


if __name__ == "__main__":
    sys.exit(main())
