"""Samples under a constraint on verl's vLLM servers: one request, with `allowed_token_ids`, for each sampled token."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

import numpy as np
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.rollout_trace import rollout_trace_op

from rollout.constraints import Constraint, FreeText, Mask, Vocabulary
from rollout.constraints.automaton import Cursor
from rollout.errors import BudgetError, InputError, ModelError, RolloutError
from rollout.prompts import encode_prompt
from rollout.types import NO_VERSION, Sampling, Task, Trajectory, is_count
from trainer_hooks.rows import dataset_constraint
from trainer_hooks.verl.records import RECORD, write_record

ENGINE_MODULE = "trainer_hooks.verl.engine"
V2_MAX_ALLOWED = 1024  # vLLM's V2 model runner raises, inside the engine, at a longer `allowed_token_ids`
MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this

# These add up a row's rewards. The others, GAE among them, drop a reward that sits on a masked token.
SUMMING_ESTIMATORS = frozenset(
    {"gpg", "grpo", "grpo_passk", "grpo_vectorized", "opo", "reinforce_plus_plus_baseline", "rloo", "rloo_vectorized"}
)


class ReachAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """One turn under the row's "schema", "regex" or "constraint" column and its "budget" column.

    The arguments come from the loop's YAML entry. `constraint` and `budget` serve the rows that have none.
    `end_token_ids` are added to the tokenizer's.
    """

    def __init__(
        self,
        *others: Any,
        constraint: Any = None,
        budget: int | None = None,
        end_token_ids: Sequence[int] = (),
        **options: Any,
    ) -> None:
        super().__init__(*others, **options)
        _check_config(self.config.actor_rollout_ref)
        spec = OmegaConf.to_container(constraint) if OmegaConf.is_config(constraint) else constraint
        self._constraint = FreeText() if spec is None else Constraint.from_json(spec)
        self._budget = self.rollout_config.response_length if budget is None else budget
        self._vocabulary = Vocabulary.from_tokenizer(self.tokenizer, end_token_ids)

    @rollout_trace_op
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        task_id = str(row.get("index", row.get("uid")))
        try:
            return await self._run(task_id, sampling_params, row)
        except RolloutError as error:
            raise type(error)(f"task {task_id}: {error}") from None

    async def _run(self, task_id: str, sampling_params: dict[str, Any], row: dict[str, Any]) -> Any:
        began, messages = time.perf_counter(), list(row["raw_prompt"])
        constraint = dataset_constraint(row) or self._constraint
        budget = self._budget if row.get("budget") is None else row["budget"]
        prompt = encode_prompt(
            Task(messages, constraint), self.tokenizer, self._vocabulary.size, self.apply_chat_template_kwargs
        ).tolist()
        if await self.process_multi_modal_info(messages):  # only now, since verl would fetch an image's URL
            raise InputError("prompts with images, video or audio are not supported")
        self._check_lengths(len(prompt), budget)
        cursor = (await asyncio.to_thread(constraint.compile, self._vocabulary)).start(budget)
        sampling = _sampling(sampling_params)
        tokens, logprobs, sampled, steps = await self._sample(prompt, cursor, sampling)

        context, greedy = [0] * len(prompt), sampling.top_k == 1
        assert cursor.finish_reason is not None
        trajectory = Trajectory(
            task_id=task_id,
            sample=int(row.get("session_id", 0)),
            token_ids=np.array(prompt + tokens, np.int64),
            logprobs=np.array(context + logprobs, np.float32),
            loss_mask=np.array(context + sampled, np.int8),
            versions=np.full(len(prompt) + len(tokens), NO_VERSION, np.int32),  # verl keeps only their range
            prompt_length=len(prompt),
            text=self._vocabulary.text(tokens),
            finish_reason=cursor.finish_reason,
            constraint=constraint,
            budget=budget,
            end_token_ids=self._vocabulary.end_token_ids,
            sampling=sampling,
            kept=np.array(context + sampled, np.int32) if greedy else None,
        )
        # verl will put the reward on the last token. If that is forced, its logprob is 0 and it has no gradient.
        summing = self.config.algorithm.adv_estimator in SUMMING_ESTIMATORS
        steps = steps or [row.get("global_steps")]
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=tokens,
            response_mask=sampled if summing else [*sampled[:-1], 1],
            response_logprobs=logprobs,
            num_turns=2,
            metrics={"generate_sequences": time.perf_counter() - began},
            extra_fields={
                # The server does not say how many tokens top-k or top-p kept. Only validation can have them.
                RECORD: None if sampling.truncates and not greedy else write_record(trajectory),
                "finish_reason": cursor.finish_reason,
                "min_global_steps": min(steps),
                "max_global_steps": max(steps),
                "turn_scores": [],
                "tool_rewards": [],
            },
        )

    async def _sample(
        self, prompt: list[int], cursor: Cursor, sampling: Sampling
    ) -> tuple[list[int], list[float], list[int], list[Any]]:
        """The tokens, their logprobs, 1 for each sampled one, and the training steps of the weights behind them."""
        session = uuid4().hex  # keeps the requests on the one server that has their prefix in its cache
        tokens: list[int] = []
        logprobs, sampled, steps = [], [], []
        while not cursor.done:
            token, logprob = cursor.mask.forced, 0.0
            sampled.append(int(token is None))
            if token is None:
                reply = await self.server_manager.generate(
                    request_id=session, prompt_ids=prompt + tokens, sampling_params=_request(cursor.mask, sampling)
                )
                token, logprob = _checked(reply, cursor.mask)
                logprob = 0.0 if sampling.top_k == 1 else logprob
                steps += [reply.extra_fields.get(name) for name in ("min_global_steps", "max_global_steps")]
            cursor.advance(token)
            tokens.append(token)
            logprobs.append(logprob)
        return tokens, logprobs, sampled, [step for step in steps if step is not None]

    def _check_lengths(self, prompt: int, budget: Any) -> None:
        config = self.rollout_config
        if prompt > config.prompt_length:
            raise InputError(f"its prompt of {prompt} tokens exceeds rollout.prompt_length, {config.prompt_length}")
        if is_count(budget) and budget > config.response_length:
            raise BudgetError(f"budget {budget} exceeds rollout.response_length, {config.response_length}")
        if is_count(budget) and prompt + budget > (limit := config.max_model_len or math.inf):
            raise BudgetError(f"a prompt of {prompt} tokens and a budget of {budget} exceed max_model_len, {limit}")


def _check_config(config: Any) -> None:
    """Refuses the settings under which verl would not train on the distribution that was sampled."""
    rollout, libraries = config.rollout, config.model.external_lib or []
    loaded = [libraries] if isinstance(libraries, str) else list(libraries)
    loaded += os.getenv("VERL_USE_EXTERNAL_MODULES", "").split(",")
    needs = {
        f"model.external_lib={ENGINE_MODULE}": ENGINE_MODULE in loaded,
        "actor.strategy=fsdp or fsdp2": config.actor.strategy in ("fsdp", "fsdp2"),
        "rollout.name=vllm": rollout.name == "vllm",
        "rollout.logprobs_mode=processed_logprobs": rollout.logprobs_mode == "processed_logprobs",
        "rollout.top_k=-1": rollout.top_k in (-1, 0),
        "rollout.top_p=1": rollout.top_p == 1,
        # It gives every request the same seed, and so every token the same random numbers.
        "rollout.full_determinism=false": not rollout.get("full_determinism"),
        "rollout.enable_rollout_routing_replay=false": not rollout.get("enable_rollout_routing_replay"),
    }
    if missing := [f"actor_rollout_ref.{setting}" for setting, met in needs.items() if not met]:
        raise InputError(f"ReachAgentLoop is exact only with {', '.join(missing)}")


def _sampling(params: Mapping[str, Any]) -> Sampling:
    temperature, top_k = params["temperature"], params["top_k"]
    if temperature == 0:
        return Sampling(top_k=1)
    if temperature < MIN_TEMPERATURE:
        raise InputError(f"the temperature must be 0 or at least {MIN_TEMPERATURE}, not {temperature}")
    return Sampling(temperature, top_k if top_k > 0 else None, params["top_p"])


def _request(mask: Mask, sampling: Sampling) -> dict[str, Any]:
    if mask.count > V2_MAX_ALLOWED and os.getenv("VLLM_USE_V2_MODEL_RUNNER") != "0":
        raise InputError(
            f"its mask allows {mask.count} tokens, and vLLM's V2 model runner takes at most {V2_MAX_ALLOWED}; "
            "set VLLM_USE_V2_MODEL_RUNNER=0 in Ray's runtime environment"
        )
    return {
        "max_tokens": 1,
        "allowed_token_ids": np.flatnonzero(mask.array()).tolist(),  # `mask.ids` would stay in memory
        "temperature": 0.0 if sampling.top_k == 1 else sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p or 1.0,
        "repetition_penalty": 1.0,
        "logprobs": True,
    }


def _checked(reply: Any, mask: Mask) -> tuple[int, float]:
    if len(reply.token_ids) != 1:
        raise ModelError(f"the server returned {len(reply.token_ids)} tokens for 1 (stop reason: {reply.stop_reason})")
    if reply.token_ids[0] not in mask:
        raise ModelError(f"the server returned token {reply.token_ids[0]}, which was not in allowed_token_ids")
    if len(reply.log_probs or ()) != 1 or not math.isfinite(reply.log_probs[0]):
        raise ModelError(f"the server returned the logprobs {reply.log_probs} for one token")
    return reply.token_ids[0], reply.log_probs[0]
