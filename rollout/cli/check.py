"""`rollout check`: what a constraint needs, for one model's tokenizer."""

import json
from typing import Any

from rollout.cli.config import Config
from rollout.errors import InputError
from rollout.tokenizing import load_tokenizer


def run(config: str | None, **flags: Any) -> None:
    settings = Config.load(config, flags)
    constraint = settings.default_constraint()
    if constraint is None:
        raise InputError("give --schema, --regex or --constraint, or a config that has one of them")
    automaton = constraint.compile(load_tokenizer(settings.model, settings.revision))
    shortest = automaton.vocabulary.text(automaton.shortest())
    print(f"least budget     {automaton.min_tokens} tokens, the end token included")
    print(f"shortest output  {shortest if shortest and shortest.isprintable() else json.dumps(shortest)}")
    for note in automaton.narrowed:
        print(f"narrowed         {note}")
    if "budget" in settings.model_fields_set:
        automaton.start(settings.budget)
