"""What a command prints at its end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollout.evaluation import Counts
from rollout.runs import FAILURES_FILE

INVALID = "the completion does not satisfy its constraint"


@dataclass
class Summary(Counts):
    """Covers the whole run, however often it was resumed. Only the speed is that of this command."""

    resumed: int = 0
    invalid: int = 0  # these are among the failed rewards
    new_tokens: int = 0
    reward_sum: float = 0.0

    def add(self, finish_reason: str, reward: float | None, error: str | None) -> None:
        self.add_sample(reward, error is not None, finish_reason == "budget")
        self.reward_sum += reward or 0.0
        self.invalid += error == INVALID

    @property
    def flawless(self) -> bool:
        return not (self.refused_prompts or self.failed_rewards)

    def text(self, seconds: float, folder: Path) -> str:
        tokens = self.new_tokens
        rewarded = self.samples - self.failed_rewards - self.unscored
        rows = {
            "trajectories": f"{self.samples}" + f" ({self.resumed} from before)" * bool(self.resumed),
            "valid": with_share(self.samples - self.invalid, self.samples),
            "closed by budget": with_share(self.closed_by_budget, self.samples),
            "tokens/s": f"{tokens / seconds:.0f} ({tokens} tokens in {seconds:.1f} s)" if tokens else None,
            "mean reward": f"{self.reward_sum / rewarded:.4g}" if rewarded else "none",
            "failed rewards": self.failed_rewards - self.invalid or None,
            "failed prompts": f"{self.refused_prompts} (see {FAILURES_FILE})" if self.refused_prompts else None,
            "run": folder,
        }
        return aligned(rows)


def with_share(part: int, whole: int) -> str:
    return f"{part} ({part / max(whole, 1):.1%})"


def aligned(rows: Mapping[str, object]) -> str:
    return "\n".join(f"{name:<16} {value}" for name, value in rows.items() if value is not None)
