"""The errors that callers are expected to catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class RolloutError(Exception):
    """Base of every error that this package raises on purpose."""


class ConstraintError(RolloutError, ValueError):
    """A constraint is malformed, unsupported or unsatisfiable, or a token breaks it."""


class BudgetError(RolloutError, ValueError):
    """No valid completion fits the budget, or the budget does not fit the model."""


class ModelError(RolloutError, ValueError):
    """A model, its tokenizer or a set of weights cannot be served exactly."""


class BackendError(RolloutError):
    """An engine, a server or a worker is down, is set up wrongly, or returned something that breaks a promise."""


class InputError(RolloutError, ValueError):
    """A task, a setting or a file is wrong."""


class RewardError(RolloutError):
    """A reward function raised, or returned something other than one number per completion."""


class TrieFullError(RolloutError):
    """A trajectory does not fit under the trie's size cap, even with all unpinned data evicted."""


@contextmanager
def loading(name: object) -> Iterator[None]:
    """transformers and its formats raise many kinds of error for a model or a tokenizer that cannot be loaded."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error
