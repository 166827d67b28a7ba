"""The backend that runs a stock transformers model in this process, and decodes each group as a tree."""

from rollout.backends.embedded.backend import EmbeddedBackend

__all__ = ["EmbeddedBackend"]
