"""The agent loop inside verl's own workers. vLLM does not run here: `StandInServer` answers in its place."""

import asyncio
import json
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
import transfer_queue
from support import PERSON, plain_logprobs, validator
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle
from verl_support import StandInServer, infer, make_engine, ratio_errors, verl_config

from rollout import BudgetError, Choice, InputError, ModelError
from trainer_hooks.verl import agent_loop
from trainer_hooks.verl.records import RECORD, read_record

ROWS = [
    {"schema": json.dumps(PERSON), "budget": 24},
    {"regex": "[a-c]{2,6}( and [0-9])*", "budget": 8},
    {"constraint": Choice(["only this"]).to_json()},
    {},
]


@pytest.fixture
def configure(model_folder, tmp_path):
    """With the loop's YAML entry and the settings that the manual gives."""
    manual = (Path(__file__).parents[2] / "docs/verl.md").read_text()
    (tmp_path / "loops.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.S)[1])
    settings = re.findall(r"^  (actor_rollout_ref\S+)", manual.replace("=loops.yaml", f"={tmp_path}/loops.yaml"), re.M)
    return lambda *overrides: verl_config(model_folder, *settings, *overrides)


@pytest.fixture
def server(model_folder):
    return StandInServer(model_folder)


def columns(rows):
    rows = [{"raw_prompt": [{"role": "user", "content": "the answer is " * (i + 1)}]} | r for i, r in enumerate(rows)]
    return {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}


def generate(config, server, rows=ROWS, **meta_info):
    async def run():
        prompts = {name: np.fromiter(column, object) for name, column in columns(rows).items()}
        batch = DataProto(non_tensor_batch=prompts, meta_info=meta_info)
        return await AgentLoopWorker(config, server).generate_sequences(batch)

    return asyncio.run(run())


def trajectories(batch):
    ids = [row["input_ids"][row["attention_mask"].bool()].numpy() for row in batch.batch]
    return list(map(read_record, batch.non_tensor_batch[RECORD], ids))


def test_samples_are_valid_and_the_actor_rebuilds_them(configure, server, model, tokenizer):
    config = configure(".rollout.temperature=0.8")
    batch = generate(config, server, ROWS * 2)
    found = trajectories(batch)
    texts = [tokenizer.decode(t.completion_ids[:-1]) for t in found]
    validator(PERSON).validate(json.loads(texts[0]))
    assert re.fullmatch(ROWS[1]["regex"], texts[1]) and texts[2] == "only this" and re.fullmatch("[0-9]{1,6}", texts[3])
    assert [t.budget for t in found[:4]] == [24, 8, 16, 16]
    for t, row in zip(found, batch.batch, strict=True):
        expected = plain_logprobs(model, tokenizer, t)[t.prompt_length :]
        np.testing.assert_allclose(row["rollout_log_probs"][: len(expected)], expected, atol=1e-4)
    assert server.requests == batch.batch["response_mask"].sum() < sum(len(t.completion_ids) for t in found)
    assert batch.non_tensor_batch["max_global_steps"][0] == 3
    assert ratio_errors(infer(make_engine(config), batch)["log_probs"], batch.batch).max() < 1e-3


@pytest.mark.parametrize("sampled_for", ["gae", "grpo"])
def test_a_reward_on_the_last_token_reaches_gae_only_if_the_loop_unmasks_it(configure, server, sampled_for):
    config = configure(f"algorithm.adv_estimator={sampled_for}")
    batch = generate(config, server, [{"regex": "[a-c]{2} is all"}] * 4)
    rewards = torch.zeros_like(batch.batch["rollout_log_probs"])
    rewards[range(4), batch.batch["attention_mask"][:, -32:].sum(1) - 1] = 1  # where verl puts them
    batch.batch.update({"token_level_rewards": rewards, "values": torch.zeros_like(rewards)})
    returns = compute_advantage(batch, "gae", config=config.algorithm).batch["returns"]
    assert returns[:, 0].tolist() == [float(sampled_for == "gae")] * 4
    assert ratio_errors(infer(make_engine(config), batch)["log_probs"], batch.batch).max() < 1e-3


@pytest.mark.parametrize("name", sorted(agent_loop.SUMMING_ESTIMATORS))
def test_the_summing_estimators_see_a_masked_reward(configure, name):
    rewards, mask = torch.tensor([[0.0, 1], [0, 0]]), torch.tensor([[1, 0], [1, 0]])
    advantages, _ = get_adv_estimator_fn(name)(
        token_level_rewards=rewards, response_mask=mask, index=np.array(["a", "a"]), config=configure().algorithm
    )
    assert advantages[0, 0] > advantages[1, 0]


def test_validation_may_be_greedy_or_truncated(configure, server, model, tokenizer):
    batch = generate(configure(), server, validate=True)
    assert not batch.batch["rollout_log_probs"].any()
    assert not any(plain_logprobs(model, tokenizer, t).any() for t in trajectories(batch))
    config = configure(".rollout.val_kwargs.temperature=1", ".rollout.val_kwargs.top_k=2")
    with pytest.raises(InputError, match=f'no "{RECORD}"'):
        infer(make_engine(config), generate(config, server, validate=True))


@pytest.mark.parametrize(
    "setting",
    [
        ".model.external_lib=null",
        ".actor.strategy=megatron",
        ".rollout.name=sglang",
        ".rollout.logprobs_mode=raw_logprobs",
        ".rollout.top_k=20",
        ".rollout.top_p=0.9",
        ".rollout.full_determinism=true",
        ".rollout.enable_rollout_routing_replay=true",
    ],
)
def test_inexact_settings_are_refused(configure, server, setting):
    with pytest.raises(Exception, match=f"exact only with actor_rollout_ref{setting.split('=')[0]}="):  # Hydra wraps it
        generate(configure(setting), server)
    assert not server.requests


@pytest.mark.parametrize(
    ("row", "settings", "error", "message"),
    [
        ({"schema": json.dumps(PERSON), "budget": 2}, [], BudgetError, "budget 2 is below"),
        ({"budget": 33}, [], BudgetError, "exceeds rollout.response_length, 32"),
        ({}, [".rollout.max_model_len=20"], BudgetError, "exceed max_model_len, 20"),
        ({}, ["data.max_prompt_length=3"], InputError, "exceeds rollout.prompt_length, 3"),
        ({}, [".rollout.temperature=0.001"], InputError, "at least 0.01"),
        ({"schema": PERSON}, [], InputError, "must be text"),
        ({"schema": "{}", "regex": "a"}, [], InputError, "more than one constraint"),
    ],
)
def test_bad_rows_are_refused_before_sampling(configure, server, row, settings, error, message):
    with pytest.raises(error, match=f"task 17: .*{message}"):
        generate(configure(*settings), server, [row | {"index": 17}])
    assert not server.requests


def test_a_wide_mask_needs_the_v1_model_runner(configure, server, monkeypatch):
    monkeypatch.setattr(agent_loop, "V2_MAX_ALLOWED", 5)
    monkeypatch.delenv("VLLM_USE_V2_MODEL_RUNNER", raising=False)
    with pytest.raises(InputError, match="VLLM_USE_V2_MODEL_RUNNER=0"):
        generate(configure(), server, [{}])
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    generate(configure(), server, [{}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [], "stop_reason": "aborted"}, "aborted"),
        ({"token_ids": [1]}, "not in allowed_token_ids"),
        ({"log_probs": None}, "logprobs None"),
        ({"log_probs": [-np.inf]}, "-inf"),
    ],
)
def test_a_wrong_reply_is_an_error(configure, server, change, message):
    class Wrong:
        async def generate(self, **request):
            return TokenOutput(**(await server.generate(**request)).model_dump() | change)

    with pytest.raises(ModelError, match=message):
        generate(configure(), Wrong(), [{}])


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for Ray's socket paths
        ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder)
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield
        finally:
            ray.shutdown()


def test_through_ray_and_transfer_queue_to_the_actor(cluster, configure, model_folder):
    """The path of verl's default trainer: its worker, client, load balancer, queue and filler rows."""
    config = configure(".rollout.n=2", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1")
    transfer_queue.init(config.transfer_queue)
    try:
        balancer = get_router_handle({"stand-in": ray.remote(StandInServer).remote(model_folder)})
        worker = AgentLoopWorkerTQ.remote(config, LLMServerClient(config, balancer))
        uids = ["a", "b", "c", "d"]
        prompts = tensordict_utils.get_tensordict(
            columns(ROWS) | {"uid": uids, "index": list(range(4))}, {"global_steps": 3}
        )
        ray.get(worker.generate_sequences.remote(prompts), timeout=300)
        for _ in range(1000):
            tags = transfer_queue.kv_list("train").get("train", {})
            if all(tags.get(uid, {}).get("status") in ("finished", "failure") for uid in uids):
                break
            time.sleep(0.3)
        assert [tags[uid]["status"] for uid in uids] == ["finished"] * 4
        keys = [key for key in tags if key not in uids]
        assert {(tags[key]["min_global_steps"], tags[key]["max_global_steps"]) for key in keys} == {(3, 3)}
        meta = transfer_queue.KVBatchMeta(partition_id="train", keys=keys, tags=[tags[key] for key in keys])
        data = transfer_queue.kv_batch_get(upsample_batch_to_divisible_size(meta, 12, 0).keys, "train")
        sampler = data.select("rollout_log_probs", "response_mask").to_padded_tensor()
        assert len(data) == 12 and sampler["response_mask"].any(1).sum() == 6
        assert ratio_errors(infer(make_engine(config), data)["log_probs"], sampler).max() < 1e-3
    finally:
        transfer_queue.close()
