"""One self-contained HTML page about a run: its rewards, its lengths, and some of its groups as trees."""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from rollout.errors import InputError
from rollout.outputs import new_output, unused
from rollout.redaction import BACKEND_SETTINGS
from rollout.report.survey import Survey
from rollout.report.trees import MAX_SAMPLES, Grower, visible
from rollout.sources import ResultSource, Rollouts
from rollout.types import is_count

MAX_GROUPS = 10_000
TOKENS_A_GROUP = 1500  # on average; the page stays quick to open however long the answers are


def write_report(source: Rollouts, path: str | Path, *, groups: int = 100, tokenizer: Any = None) -> None:
    """`source` is a run's folder, a manager (for what its trie holds), or Result objects.

    The figures cover all of it. At most `groups` groups are drawn: the extremes, and a random sample of the others.
    """
    if not is_count(groups, 0) or groups > MAX_GROUPS:
        raise InputError(f"groups must be a whole number from 0 to {MAX_GROUPS}, not {groups!r}")
    results, survey = ResultSource(source, tokenizer), Survey(groups)
    unused(path)
    grower = Grower(results.tokenizer) if groups else None
    for result in results.with_failures():
        survey.add(result)

    drawn, room = [], groups * TOKENS_A_GROUP
    for result, reason in survey.picked() if grower else ():
        drawn.append(grower.group(result, reason))  # type: ignore[union-attr]
        if (room := room - drawn[-1].size) <= 0:
            break

    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    templates.filters["visible"] = visible
    text = templates.from_string(page).generate(
        name=results.folder.resolve().name if results.folder else "Rollouts",
        settings=results.settings,
        config=results.config,
        shown_settings=_shareable(results),
        survey=survey,
        scores=survey.tally.evaluation(),
        groups=sorted(drawn, key=lambda group: group.place),
        max_samples=MAX_SAMPLES,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with new_output(path) as file:
        file.writelines(part.encode(errors="backslashreplace") for part in text)


def _shareable(results: ResultSource) -> dict[str, Any]:
    listed = {**results.config, **results.settings.get("versions", {})}
    return {
        name: value for name, value in listed.items() if value not in (None, {}, []) and name not in BACKEND_SETTINGS
    }
