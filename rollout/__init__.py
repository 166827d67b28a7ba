"""Rollouts that are valid, finish within their budget, and carry exact logprobs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.agents import Agent, Environment, Reply, Step, ToolEnvironment, Workflow
    from rollout.asynchronous import AsyncRollouts
    from rollout.constraints import (
        Boxes,
        Choice,
        Constraint,
        FreeText,
        JsonSchema,
        Regex,
        Sequence,
        StateMachine,
        ThinkThenAnswer,
        ToolCalls,
        Until,
        Vocabulary,
    )
    from rollout.errors import (
        BackendError,
        BudgetError,
        ConstraintError,
        InputError,
        ModelError,
        RewardError,
        RolloutError,
        TrieFullError,
    )
    from rollout.evaluation import Evaluation, evaluate
    from rollout.exports import Export
    from rollout.grouping import by_task
    from rollout.hashing import is_held_out
    from rollout.logits_processor import ReachabilityLogitsProcessor
    from rollout.manager import RolloutManager
    from rollout.report import write_report
    from rollout.rewards import Rewards
    from rollout.runs import read_results, read_run, read_settings
    from rollout.serving import Server
    from rollout.trie import TrajectoryTrie
    from rollout.types import Result, Source, Task, Trajectory, Turn

__all__ = [
    "Agent",
    "AsyncRollouts",
    "BackendError",
    "Boxes",
    "BudgetError",
    "Choice",
    "Constraint",
    "ConstraintError",
    "Environment",
    "Evaluation",
    "Export",
    "FreeText",
    "InputError",
    "JsonSchema",
    "ModelError",
    "ReachabilityLogitsProcessor",
    "Regex",
    "Reply",
    "Result",
    "RewardError",
    "Rewards",
    "RolloutError",
    "RolloutManager",
    "Sequence",
    "Server",
    "Source",
    "StateMachine",
    "Step",
    "Task",
    "ThinkThenAnswer",
    "ToolCalls",
    "ToolEnvironment",
    "Trajectory",
    "TrajectoryTrie",
    "TrieFullError",
    "Turn",
    "Until",
    "Vocabulary",
    "Workflow",
    "by_task",
    "evaluate",
    "is_held_out",
    "read_results",
    "read_run",
    "read_settings",
    "write_report",
]

# The lightest first: a name loads no heavier library than it needs, and the command line starts at once.
_MODULES = (
    *(
        "errors",
        "types",
        "hashing",
        "grouping",
        "trie",
        "constraints",
        "rewards",
        "runs",
        "manager",
        "asynchronous",
        "agents",
    ),
    *("evaluation", "exports", "report", "logits_processor", "serving"),
)


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        value = getattr(import_module(f"rollout.{module}"), name, None)
        if getattr(value, "__module__", "").startswith("rollout."):
            globals()[name] = value
            return value
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
