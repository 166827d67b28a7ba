"""The `rollout` command. Each subcommand is imported only when it runs, so that help and mistakes come at once."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from rollout.cli import export_flags, serve_flags
from rollout.errors import RolloutError

EXIT_SOME_FAILED, EXIT_REFUSED, EXIT_INTERRUPTED = 1, 2, 130


def main(arguments: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = import_module(f"rollout.cli.{options.pop('command')}")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop saves as Ctrl-C does
    try:
        return EXIT_SOME_FAILED if command.run(**options) is False else 0
    except (RolloutError, OSError) as error:
        print(f"rollout: {error}", file=sys.stderr)
        return EXIT_REFUSED
    except KeyboardInterrupt:
        print("rollout: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, before)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout", description="Valid rollouts that finish within their budget.")
    commands = parser.add_subparsers(dest="command", required=True)

    def configured(name: str, summary: str, *flag_sets: Callable[[argparse.ArgumentParser], None]) -> Any:
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        command.add_argument("config", nargs="?", default=None, help="a YAML file of settings; flags override it")
        command.add_argument("--model", help="a hub name or a folder")
        command.add_argument("--revision", help="the model's branch, tag or commit")
        command.add_argument("--budget", type=int, help="the most tokens in a completion, its end token included")
        for add_to in flag_sets:
            add_to(command)
        return command

    sampled = (_prompt_flags, _constraint_flags, _sampling_flags, _backend_flags)
    generate = configured("generate", "Sample groups of trajectories for prompts, or resume doing so.", *sampled)
    generate.add_argument("--output", metavar="RUN", help="a new folder, or the run to resume")
    generate.add_argument("--save-seconds", type=float, metavar="SECONDS", help="between saves, at most (default 60)")
    generate.add_argument("--max-failed-groups", type=int, metavar="N", help="in a row, to stop the run (default 32)")
    generate.add_argument("--wandb", nargs="?", const="reach-rollout", metavar="PROJECT", help="log metrics, samples")

    evaluate = configured("evaluate", "Score a model: its mean reward and pass@k.", *sampled)
    evaluate.add_argument("--output", metavar="FILE.json", help="also write the scores there")
    evaluate.add_argument("--k", type=int, action="append", help="a k of pass@k; repeatable")
    evaluate.add_argument("--pass-reward", type=float, help="the least reward that passes (default 1)")

    serve = configured("serve", "Serve a model to agents, and record their calls.", _backend_flags, serve_flags.add_to)
    serve.add_argument("--output", metavar="RUN", help="a new folder, or the run to add to")

    configured("check", "Print a constraint's least budget and a shortest valid output.", _constraint_flags)

    export_flags.add_to(commands)
    return parser


class _Rename(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, options: argparse.Namespace, value: Any, _: Any = None) -> None:
        new, _, old = value.partition("=")
        if not (new and old):
            parser.error(f"--column takes NEW=OLD, such as prompt=question, not {value!r}")
        options.columns = getattr(options, "columns", {}) | {new: old}


def _prompt_flags(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("prompts")
    flags.add_argument(
        "--prompts", metavar="DATA", help="JSON Lines, JSON, CSV, Parquet, tar shards, a saved dataset or a hub name"
    )
    flags.add_argument("--subset", help="a hub dataset's configuration")
    flags.add_argument("--split", help="default: train, or the only one")
    flags.add_argument("--column", dest="columns", action=_Rename, metavar="NEW=OLD", help="such as prompt=question")
    flags.add_argument("--prompt-template", metavar="JINJA", help="such as 'Q: {{ question }}'")
    flags.add_argument("--held-out", type=float, metavar="SHARE", help="the ids that generate skips and evaluate keeps")
    flags.add_argument("--limit", type=int, help="use only the first prompts")
    flags.add_argument("--image-folder", metavar="DIR", help="where images' paths start (default: beside the prompts)")
    flags.add_argument("--longest-side", type=int, metavar="PIXELS", help="scale larger images down to this")


def _constraint_flags(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("constraint")
    flags.add_argument("--schema", metavar="FILE", help="a JSON Schema file")
    flags.add_argument("--regex", metavar="PATTERN")
    flags.add_argument("--constraint", metavar="FILE", help="any constraint, described in YAML or JSON")


def _sampling_flags(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("sampling and rewards")
    flags.add_argument("--group-size", type=int, help="samples a prompt (default 1)")
    flags.add_argument("--seed", type=int, help="default 0")
    flags.add_argument("--temperature", type=float, help="default 1")
    flags.add_argument("--top-k", type=int)
    flags.add_argument("--top-p", type=float)
    named = "a built-in one such as exact_match, MODULE:FUNCTION or FILE.py:FUNCTION"
    flags.add_argument("--reward", dest="rewards", action="append", metavar="NAME", help=f"{named}; repeatable")
    flags.add_argument("--reward-weight", dest="reward_weights", action="append", metavar="W", help="one for each")
    flags.add_argument("--reward-timeout", type=float, metavar="SECONDS", help="for one call (default 60)")
    flags.add_argument("--reward-threads", type=int, metavar="N", help="run plain functions beside the sampling")


def _backend_flags(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("backend")
    flags.add_argument("--backend", help="transformers (the default), vllm or ray")
    flags.add_argument("--dtype", help="auto (the default), float32, bfloat16 or float16")
    flags.add_argument("--device", help="default: cuda if there is one, else cpu")
    flags.add_argument("--kv-cache-gb", type=float, help="the most memory for keys and values")
    flags.add_argument("--max-samples", type=int, help="the most samples under way at once")
    flags.add_argument("--server", metavar="URL", help="a running vLLM server")
    flags.add_argument("--workers", type=int, help="how many Ray workers")
