"""Finding labelled boxes in an image: tasks, their reward, and the way from an answer back to pixels."""

from rollout.constraints.boxes import Boxes
from rollout.grounding.boxes import Box, read_boxes
from rollout.grounding.reward import iou_reward

__all__ = ["Box", "Boxes", "iou_reward", "read_boxes"]
