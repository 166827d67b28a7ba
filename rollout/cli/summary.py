"""What `rollout generate` prints at its end."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rollout.runs import FAILURES_FILE

INVALID = "the completion does not satisfy its constraint"


@dataclass
class Summary:
    """Covers the whole run, however often it was resumed. Only the speed is that of this command."""

    trajectories: int = 0
    resumed: int = 0
    invalid: int = 0
    closed_by_budget: int = 0
    new_tokens: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0
    reward_failures: int = 0
    failed_prompts: int = 0

    def add(self, finish_reason: str, reward: float | None, error: str | None) -> None:
        self.trajectories += 1
        self.closed_by_budget += finish_reason == "budget"
        self.rewarded += reward is not None
        self.reward_sum += reward or 0.0
        self.invalid += error == INVALID
        self.reward_failures += error not in (None, INVALID)

    @property
    def flawless(self) -> bool:
        return not (self.failed_prompts or self.reward_failures or self.invalid)

    def text(self, seconds: float, folder: Path) -> str:
        total, valid, tokens = max(self.trajectories, 1), self.trajectories - self.invalid, self.new_tokens
        rows = {
            "trajectories": f"{self.trajectories}" + f" ({self.resumed} from before)" * bool(self.resumed),
            "valid": f"{valid} ({valid / total:.1%})",
            "closed by budget": f"{self.closed_by_budget} ({self.closed_by_budget / total:.1%})",
            "tokens/s": f"{tokens / seconds:.0f} ({tokens} tokens in {seconds:.1f} s)" if tokens else None,
            "mean reward": f"{self.reward_sum / self.rewarded:.4g}" if self.rewarded else "none",
            "failed rewards": self.reward_failures or None,
            "failed prompts": f"{self.failed_prompts} (see {FAILURES_FILE})" if self.failed_prompts else None,
            "run": folder,
        }
        return "\n".join(f"{name:<17}{value}" for name, value in rows.items() if value is not None)
