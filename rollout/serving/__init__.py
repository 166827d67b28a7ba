"""An OpenAI-compatible endpoint that records its callers' episodes, token for token."""

from rollout.serving.server import Server

__all__ = ["Server"]
