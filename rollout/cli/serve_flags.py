"""The flags that only `rollout serve` has."""

import argparse


def add_to(command: argparse.ArgumentParser) -> None:
    pass
