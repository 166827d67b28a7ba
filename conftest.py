"""Runs before the tests import any library, since these read their settings on import."""

import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

# verl needs its own environment. `make test-verl` names this folder, which overrides the exclusion.
collect_ignore = ["tests/verl"]
