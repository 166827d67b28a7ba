"""TRL's GRPO and RLOO trainers, sampling under a constraint and training on that same distribution.

TRL has no public hook that reaches its loss, so this overrides private methods of TRL 1.21. Only this file does.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import trl
from torch import Tensor
from trl.trainer.utils import split_tensor_dict

from rollout import Constraint, InputError, RolloutError, RolloutManager, Task, Trajectory
from rollout.hashing import stable_hash
from trainer_hooks.metrics import WandbLogger, logprob_gap, rollout_metrics
from trainer_hooks.policy import policy_outputs
from trainer_hooks.rows import CONSTRAINT_COLUMNS, dataset_constraint

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

Row = dict[str, Any]
# Each of these would sample in a way that the trainer cannot rebuild. The values are the defaults.
_UNSUPPORTED = {
    "use_vllm": False,
    "use_transformers_continuous_batching": False,
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": None,
}


class _Reachable(_Base):  # type: ignore[misc]
    """`constraint` and `budget` are each one value, or a function of a dataset row.

    Without `constraint`, a row's "schema", "regex" or "constraint" column is used. Without `budget`, its "budget"
    column is, or else `max_completion_length`. `budget_penalty` is taken off the reward where the budget steered
    the ending. `rollout_options` go to `RolloutManager.from_pretrained`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        constraint: Constraint | Callable[[Row], Constraint | None] | None = None,
        budget: int | Callable[[Row], int] | None = None,
        budget_penalty: float = 0.0,
        rollout_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        refused = [name for name, usual in _UNSUPPORTED.items() if getattr(args, name, None) not in (None, usual, {})]
        refused += [name for name in ("tools", "rollout_func", "environment_factory") if options.get(name)]
        if refused:
            raise InputError(f"{', '.join(refused)} cannot be used with {type(self).__module__}.{type(self).__name__}")
        super().__init__(model, reward_funcs, args, *others, **options)
        deepspeed = self.accelerator.state.deepspeed_plugin
        if self.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3):
            raise InputError("the sampler shares the trainer's weights, so FSDP and ZeRO-3 may not shard them")
        self._constraint, self._budget, self._rollout_options = constraint, budget, rollout_options or {}
        self._manager: RolloutManager | None = None
        self._sampled_at: int | None = None  # the optimizer step of the manager's version
        self._train_sampled_at = 0
        self._rows: list[Row] = []
        self._scoring: list[Trajectory] = []  # the rows of the tensors that TRL is about to ask logprobs for
        self._unshuffled: Row | None = None
        self.trajectories: list[Trajectory] = []  # this process's latest batch
        self._penalises = bool(budget_penalty)
        if self._penalises:
            self.reward_funcs: list[Any] = [*self.reward_funcs, self._budget_rewards]
            self.reward_func_names: list[str] = [*self.reward_func_names, "closed_by_budget"]
            self.reward_processing_classes: list[Any] = [*self.reward_processing_classes, None]
            self.reward_weights: Tensor = torch.cat([self.reward_weights, torch.tensor([budget_penalty])])

    @property
    def manager(self) -> RolloutManager:
        """Shares the trainer's model. It is made on first use, when that model is on its device."""
        if self._manager is None:
            model = self.accelerator.unwrap_model(self.model)
            with self.accelerator.autocast():
                self._manager = RolloutManager.from_pretrained(
                    model, tokenizer=self._tokenizer, **self._rollout_options
                )
        return self._manager

    def _budget_rewards(self, **_: Any) -> list[float]:
        return [-float(t.finish_reason == "budget") for t in self.trajectories]

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(
            dict.fromkeys([*self._signature_columns, *CONSTRAINT_COLUMNS, "budget"])
        )

    def _task(self, prompt: list[int], row: Row) -> Task:
        constraint = dataset_constraint if self._constraint is None else self._constraint
        budget: Any = row.get("budget") if self._budget is None else self._budget
        budget = budget(row) if callable(budget) else self.max_completion_length if budget is None else budget
        return Task(prompt, constraint(row) if callable(constraint) else constraint, budget)

    def _sample(self, prompt_ids: list[list[int]], images: Any) -> list[list[int]]:
        if images or any(row.get("image") or row.get("images") for row in self._rows):
            raise InputError("image prompts are not supported")
        manager, step, began = self.manager, self.state.global_step, time.perf_counter()
        if self._sampled_at not in (None, step):
            manager.update_weights()  # it shares the model, so there is nothing to copy
        self._sampled_at = step
        self.eos_token_ids = list(manager.vocabulary.end_token_ids)  # TRL takes any other ending for a truncation
        # TRL repeats each prompt, and a group may be cut between two processes.
        runs = [list(run) for _, run in groupby(map(self._task, prompt_ids, self._rows))]
        groups: dict[int, list[Trajectory]] = {}
        for size in sorted(set(map(len, runs))):
            chosen = [index for index, run in enumerate(runs) if len(run) == size]
            seed = stable_hash(self.args.seed, self._mode, step, self._step, self.accelerator.process_index, size)
            sampling = {"temperature": self.temperature, "top_k": self.top_k or None, "top_p": self.top_p}
            try:
                with self.accelerator.autocast():
                    found = manager.generate([runs[index][0] for index in chosen], size, seed, **sampling)
            except RolloutError as error:
                error.add_note(f"The prompts: {[self._tokenizer.decode(runs[i][0].prompt)[-80:] for i in chosen]}")
                raise
            groups.update(zip(chosen, found, strict=True))
        self.trajectories = self._scoring = [t for index in range(len(runs)) for t in groups[index]]
        metrics = rollout_metrics(manager, self.trajectories, time.perf_counter() - began)
        self._record({name: value for name, value in metrics.items() if not name.endswith(("staleness", "_failed"))})
        return [t.completion_ids.tolist() for t in self.trajectories]

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _record(self, metrics: dict[str, float]) -> None:
        values = self.accelerator.gather(torch.tensor([list(metrics.values())], device=self.accelerator.device))
        for name, column in zip(metrics, values.T, strict=True):
            self._metrics[self._mode][name].append((column.max() if name.endswith("_max") else column.mean()).item())

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        if self._penalises:  # a penalty alone is no reward: TRL leaves a row without any out of its group's baseline
            rewards[rewards[:, :-1].isnan().all(1), -1] = torch.nan
        own = rewards.split(len(prompts))[self.accelerator.process_index].cpu()
        totals = [None if row.isnan().all() else (row * self.reward_weights.cpu()).nansum().item() for row in own]
        self.trajectories = [replace(t, reward=total) for t, total in zip(self.trajectories, totals, strict=True)]
        return rewards

    def _generate_and_score_completions(self, inputs: list[Row]) -> Row:
        self._rows = inputs
        batch: Row = super()._generate_and_score_completions(inputs)
        if self.mask_truncated_completions:  # TRL looks for a missing end token, and here each completion has one
            cut = [row for row, t in enumerate(self.trajectories) if t.finish_reason == "budget"]
            for name in batch.keys() & {"completion_mask", "old_logps"}:  # the second is RLOO's sum under the first
                batch[name][cut] = 0
        batch["trajectories"] = self.trajectories  # TRL shuffles and splits a list along with the tensors
        if self.model.training:
            self._unshuffled, self._train_sampled_at = batch, self.state.global_step
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Row:
        inputs: Row = super()._prepare_inputs(generation_batch)
        batch, self._unshuffled, parts = self._unshuffled, None, self.args.steps_per_generation
        if batch is None or self.args.gradient_accumulation_steps % parts:
            return inputs
        # The whole batch goes into one optimizer step, so shuffling would only tear shared prompts apart.
        self._buffered_inputs = split_tensor_dict(batch, parts)
        return self._buffered_inputs[self._step % parts]

    def _compute_loss(self, model: Any, inputs: Row) -> Any:
        self._scoring = inputs["trajectories"]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        trajectories, size = self._scoring, batch_size or len(input_ids)
        with self.accelerator.autocast():
            outputs = [
                policy_outputs(model, self._tokenizer, part, entropy=compute_entropy, aux_loss=compute_aux_loss)
                for part in (trajectories[start : start + size] for start in range(0, len(trajectories), size))
            ]
        logprobs = [row for output in outputs for row in output.logprobs]
        if compute_entropy:  # only the loss asks for it, and that is the policy's own pass
            staleness = self.state.global_step - self._train_sampled_at if self.model.training else 0
            self._record(
                {"rollout/staleness": float(staleness)} | ({} if staleness else logprob_gap(trajectories, logprobs))
            )

        def completions(rows: list[Tensor]) -> Tensor:
            tails = [row[t.prompt_length :] for row, t in zip(rows, trajectories, strict=True)]
            return torch.stack([torch.nn.functional.pad(tail, (0, logits_to_keep - len(tail))) for tail in tails])

        entropies = (
            completions([row for output in outputs for row in output.entropies or ()]) if compute_entropy else None
        )
        aux_losses = [output.aux_loss for output in outputs if output.aux_loss is not None]
        return completions(logprobs), entropies, torch.stack(aux_losses).mean() if aux_losses else None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)  # first, since before any training it is what starts the wandb run
        if "wandb" in (self.args.report_to or ()) and self.accelerator.is_main_process and self.trajectories:
            logger = WandbLogger(self.manager)
            logger.run.log(logger.samples(self.trajectories) | {"train/global_step": self.state.global_step})


class GRPOTrainer(_Reachable, trl.GRPOTrainer):  # type: ignore[misc, name-defined]
    __doc__ = _Reachable.__doc__

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        completions = self._sample(prompt_ids, images)
        return completions, [t.logprobs[t.prompt_length :].tolist() for t in self.trajectories], None

    def _generate_and_score_completions(self, inputs: list[Row]) -> Row:
        batch = super()._generate_and_score_completions(inputs)
        sampled = np.zeros(batch["completion_mask"].shape, np.int64)
        for row, t in zip(sampled, self.trajectories, strict=True):
            row[: len(t.completion_ids)] = t.loss_mask[t.prompt_length :]
        # TRL's name for the mask of the tokens that the model chose. Forced ones stay out of the loss and its count.
        batch["tool_mask"] = torch.from_numpy(sampled).to(self.accelerator.device)
        batch["num_items_in_batch"] = self.accelerator.gather(
            (batch["tool_mask"] * batch["completion_mask"]).sum()
        ).sum()
        return batch


class RLOOTrainer(_Reachable, trl.RLOOTrainer):  # type: ignore[misc, name-defined]
    __doc__ = _Reachable.__doc__

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        return self._sample(prompt_ids, images)
