"""Sampling on vLLM, in this process or on a server. The mask is applied by `rollout.vllm_plugin`."""

from rollout.backends.vllm.params import sampling_params

__all__ = ["sampling_params"]
