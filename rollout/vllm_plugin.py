"""All that relies on vLLM's private names. vLLM loads this file in each of its processes, so it imports little.

A public logits processor would have to read each step's tokens back from the device. A grammar object lives in the
scheduler, which has them anyway, and its mask takes vLLM's own bitmask path.
"""

from __future__ import annotations

import logging
import os
from typing import Any

ARGUMENT = "reach_rollout"  # the key in a request's `extra_args`
RELOAD = "reach_rollout_reload"  # the method that `collective_rpc` can call
OLDEST, NEWEST = (0, 32), (0, 36)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def register() -> None:
    import vllm

    if not OLDEST <= release(vllm.__version__) <= NEWEST:
        logging.getLogger(__name__).warning("reach-rollout does not support vLLM %s, and stays off", vllm.__version__)
        return
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.worker_base import WorkerBase

    if hasattr(WorkerBase, RELOAD):
        return
    setattr(WorkerBase, RELOAD, _reload)
    original = vars(StructuredOutputManager)["_create_grammar"]  # a static method in some releases

    def create_grammar(manager: Any, request: Any, *others: Any) -> Any:
        params = request.sampling_params
        spec = (params.extra_args or {}).get(ARGUMENT)
        if spec is None:
            return original.__get__(manager)(request, *others)
        from rollout.backends.vllm.grammar import ReachGrammar

        request.structured_output_request.reasoning_ended = True  # or a reasoning parser would hold the mask back
        stops = {params.eos_token_id, *params.stop_token_ids} - {None}
        width = manager.vllm_config.model_config.get_vocab_size()
        room = min(request.max_tokens, manager.vllm_config.model_config.max_model_len - request.num_prompt_tokens)
        try:
            if release(vllm.__version__) < NEWEST:
                _refuse_known_faults(manager.vllm_config, params)
            grammar = ReachGrammar.parse(spec, manager.tokenizer, width, stops, request.prompt_token_ids, room)
        except Exception as error:  # some releases tell the client only that it failed
            logging.getLogger("vllm").error("reach-rollout refused request %s: %s", request.request_id, error)
            raise
        params.stop_token_ids = list(grammar.end_token_ids)  # a chat template may end a turn with another token
        if hasattr(params, "_stop_token_ids_set"):
            params._stop_token_ids_set = frozenset(grammar.end_token_ids)
        return grammar

    StructuredOutputManager._create_grammar = create_grammar


def _refuse_known_faults(config: Any, params: Any) -> None:
    if config.speculative_config:
        raise ValueError("with speculative decoding, this release's logprobs are wrong under a mask")
    chunked = config.scheduler_config.enable_chunked_prefill
    if chunked and params.seed is not None and config.device_config.device_type == "cpu":
        raise ValueError("on a CPU, a seed in a chunked prefill kills this release; use --no-enable-chunked-prefill")


def _reload(worker: Any, path: str) -> str | None:
    """Loads a checkpoint into a worker. Returns why not, if its weights are unchanged."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    if not os.path.isdir(path):
        return f"the engine cannot see the folder {path}"
    worker.reload_weights(weights_path=path)
    for layer in worker.get_model().modules():
        # On a CPU, the output layer multiplies by a packed copy, which a tied layer does not renew by itself.
        if isinstance(layer, ParallelLMHead) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)
    return None
