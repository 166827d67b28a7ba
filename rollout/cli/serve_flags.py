"""The flags that only `rollout serve` has."""

import argparse
import json

KEY_VARIABLE = "ROLLOUT_API_KEY"


def add_to(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("server")
    flags.add_argument("--host", help="default 127.0.0.1; any but a loopback address needs an API key")
    flags.add_argument("--port", type=int, help="default 8000")
    flags.add_argument("--api-key-file", metavar="FILE", help=f"holds the API key; or set {KEY_VARIABLE}")
    flags.add_argument("--model-name", help="the model that requests must name (default: --model)")
    flags.add_argument("--tool-format", choices=["hermes", "llama3", "json"], help="default hermes")
    flags.add_argument(
        "--thinking",
        nargs="?",
        const={},
        type=json.loads,
        metavar="JSON",
        help="think first; ThinkThenAnswer's options",
    )
    flags.add_argument("--idle-seconds", type=float, help="after which an episode ends without a reward (default 3600)")
    flags.add_argument("--max-queue", type=int, help="the most choices waiting or being sampled (default 1024)")
    flags.add_argument("--max-open", type=int, help="the most unfinished episodes (default 10000)")
