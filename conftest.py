"""Runs before the tests import any library, since these read their settings on import."""

import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

# These have their own make targets, which name the folder and so override the exclusion.
collect_ignore = ["tests/ray_workers", "tests/verl", "tests/vllm_engine"]
