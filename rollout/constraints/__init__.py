"""Constraints and their token masks. Nothing here knows a model."""

from rollout.constraints.automaton import Automaton, Cursor, stack_masks
from rollout.constraints.base import Constraint
from rollout.constraints.basic import FreeText, JsonSchema, Regex
from rollout.constraints.boxes import Boxes
from rollout.constraints.composition import Choice, Sequence, ThinkThenAnswer, Until
from rollout.constraints.engine.masks import Mask
from rollout.constraints.state_machine import StateMachine
from rollout.constraints.tools import ToolCalls
from rollout.constraints.vocabulary import Vocabulary

__all__ = [
    "Automaton",
    "Boxes",
    "Choice",
    "Constraint",
    "Cursor",
    "FreeText",
    "JsonSchema",
    "Mask",
    "Regex",
    "Sequence",
    "StateMachine",
    "ThinkThenAnswer",
    "ToolCalls",
    "Until",
    "Vocabulary",
    "stack_masks",
]
