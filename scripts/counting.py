"""A generated task with a checkable answer: pick the asked-for count out of a sentence that has three."""

import random
import re

BUDGET = 20
SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["item", "count"],
    "additionalProperties": False,
}
TRAINING_ITEMS = ["apples", "pears", "books", "pens", "cups", "hats", "coins", "eggs", "keys", "maps"]
HELD_OUT_ITEMS = ["plums", "socks", "lamps", "forks", "stamps", "shells"]


def rows(count, items, seed):
    rng, found = random.Random(seed), []
    for _ in range(count):
        things, numbers, asked = rng.sample(items, 3), rng.sample(range(10, 100), 3), rng.randrange(3)
        listed = ", ".join(f"{number} {thing}" for number, thing in zip(numbers, things, strict=True))
        messages = [
            {"role": "system", "content": "Reply in JSON: item, count."},
            {"role": "user", "content": f"I have {listed}. How many {things[asked]}?"},
        ]
        found.append({"prompt": messages, "answer": numbers[asked]})
    return found


def correct(completions, answer, **_):
    """1 if the answer is the only number in the completion. The format does not count, so free text can win too."""
    numbers = [set(re.findall("[0-9]+", completion[0]["content"])) for completion in completions]
    return [float(found == {str(expected)}) for found, expected in zip(numbers, answer, strict=True)]
