"""The `rollout` command. Each subcommand is imported only when it runs, so that help and mistakes come at once."""

from __future__ import annotations

import argparse
import signal
import sys
from importlib import import_module

from rollout.cli import export_flags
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

    def configured(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        command.add_argument("config", nargs="?", default=None, help="a YAML file of settings; flags override it")
        command.add_argument("--model", help="a hub name or a folder")
        command.add_argument("--revision", help="the model's branch, tag or commit")
        command.add_argument("--schema", metavar="FILE", help="a JSON Schema file")
        command.add_argument("--regex", metavar="PATTERN")
        command.add_argument("--constraint", metavar="FILE", help="any constraint, described in YAML or JSON")
        command.add_argument("--budget", type=int, help="the most tokens in a completion, its end token included")
        return command

    generate = configured("generate", "Sample groups of trajectories for a file of prompts.")
    generate.add_argument("--prompts", metavar="FILE", help="JSON Lines: prompt, and maybe id, schema, regex, budget")
    generate.add_argument("--output", metavar="RUN", help="a new folder")
    generate.add_argument("--group-size", type=int, help="samples a prompt (default 1)")
    generate.add_argument("--seed", type=int, help="default 0")
    generate.add_argument("--temperature", type=float, help="default 1")
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--top-p", type=float)
    generate.add_argument("--reward", dest="rewards", action="append", metavar="MODULE:FUNCTION", help="repeatable")
    generate.add_argument("--limit", type=int, help="use only the first rows")
    generate.add_argument("--backend", help="default transformers")
    generate.add_argument("--dtype", help="auto (the default), float32, bfloat16 or float16")
    generate.add_argument("--device", help="default: cuda if there is one, else cpu")
    generate.add_argument("--kv-cache-gb", type=float, help="the most memory for keys and values (default 4)")

    configured("check", "Print a constraint's least budget and a shortest valid output.")

    export_flags.add_to(commands)
    return parser
