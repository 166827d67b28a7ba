"""verl's own configuration and engine around a tiny model, and a stand-in for its vLLM server."""

from pathlib import Path

import torch
import verl
from hydra import compose, initialize_config_dir
from transformers import AutoModelForCausalLM
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.replica import TokenOutput
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding


def verl_config(model_folder, *overrides):
    """verl's PPO configuration. An override that starts with a dot is under `actor_rollout_ref`."""
    settings = [
        f".model.path={model_folder}",
        ".model.external_lib=trainer_hooks.verl.engine",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        ".actor.strategy=fsdp2",
        ".actor.ppo_micro_batch_size_per_gpu=4",
        ".actor.fsdp_config.use_torch_compile=false",
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:fp32}",
        ".actor.optim.lr=3e-3",
        ".actor.optim.total_training_steps=100",
        ".rollout.name=vllm",
        ".rollout.tensor_model_parallel_size=1",
        "data.max_prompt_length=128",
        "data.max_response_length=32",
        "algorithm.adv_estimator=grpo",
        *overrides,
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", [f"actor_rollout_ref{s}" if s[0] == "." else s for s in settings])


def make_engine(config, kind=None):
    """The actor's engine, which verl's registry picks unless `kind` is given."""
    model, actor = (omega_conf_to_dataclass(config.actor_rollout_ref[name]) for name in ("model", "actor"))
    kind = kind or EngineRegistry.get_engine_cls("language_model", actor.strategy)
    engine = kind(model, actor.engine, actor.optim, actor.checkpoint)
    engine.initialize()
    return engine


def for_engine(batch, **settings):
    """What verl's trainer and worker do to a `DataProto` or a TransferQueue batch before the engine gets it."""
    data = left_right_2_no_padding(batch.to_tensordict()) if isinstance(batch, verl.DataProto) else batch
    usual = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 4, "global_batch_size": len(data), "temperature": 1}
    tensordict_utils.assign_non_tensor(data, **usual | settings)
    return data


def infer(engine, batch, **settings):
    """The engine's outputs, as [row, response position]."""
    data = for_engine(batch, **settings)
    with engine.eval_mode():
        outputs = engine.infer_batch(data)["model_output"]
    return {name: no_padding_2_padding(output, data) for name, output in outputs.items()}


def ratio_errors(logprobs, tensors):
    """How far each sequence's trainer/sampler ratio is from 1."""
    return ((logprobs - tensors["rollout_log_probs"]) * tensors["response_mask"]).sum(1).expm1().abs()


class StandInServer:
    """Not vLLM. It answers `generate` from a plain forward pass, as vLLM documents for processed logprobs."""

    def __init__(self, model_folder):
        self.model, self.requests = AutoModelForCausalLM.from_pretrained(model_folder), 0
        self.random = torch.Generator().manual_seed(0)

    async def generate(self, request_id, prompt_ids, sampling_params, image_data=None, video_data=None):
        self.requests += 1
        assert sampling_params["max_tokens"] == 1 and sampling_params["logprobs"]
        allowed, temperature = sampling_params["allowed_token_ids"], sampling_params["temperature"]
        with torch.no_grad():
            logits = self.model(torch.tensor([prompt_ids])).logits[0, -1, allowed]
        if 0 < sampling_params["top_k"] < len(allowed) and temperature:
            logits[logits < logits.topk(sampling_params["top_k"]).values[-1]] = -torch.inf
        logprobs = (logits / (temperature or 1)).log_softmax(0)
        index = torch.multinomial(logprobs.exp(), 1, generator=self.random) if temperature else logits.argmax()
        steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 3)
        return TokenOutput(token_ids=[allowed[index]], log_probs=[logprobs[index].item()], extra_fields=steps)
