"""Runs before the tests import any library, since these read their settings on import."""

import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
