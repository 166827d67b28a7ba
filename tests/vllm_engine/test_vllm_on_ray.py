"""Ray workers that each run a real vLLM engine."""

import psutil
import pytest
from contract import assert_true_logprobs, contract_model

from rollout import InputError, Regex, RolloutManager

pytest.importorskip("ray")

from ray_workers.ray_support import all_serving, is_running, kill, pids, tasks, until


def test_vllm_workers_survive_a_kill_catch_up_and_leave_no_engine_behind(folder, tokenizer):
    def engines():
        return [child for pid in pids(manager) for child in psutil.Process(pid).children(recursive=True)]

    new, work = contract_model(tokenizer, seed=1), tasks(6, Regex("[a-z]{20}"), 24)
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256, "max_samples": 1}
    with RolloutManager.from_pretrained(folder, "ray", worker_backend="vllm", **options) as manager:
        with pytest.raises(InputError, match="top_p"):
            manager.generate(work, top_p=0.5)
        manager.update_weights(new.state_dict())
        started, stream = engines(), manager.stream(work, 2, seed=0)
        results = [next(stream)]
        kill(pids(manager)[0])
        results += stream
        assert sorted(result.index for result in results) == list(range(6))
        all_serving(manager)
        groups, started = manager.generate(work, seed=1), started + engines()
    for group in groups + [result.group for result in results]:
        for trajectory in group:
            assert_true_logprobs(trajectory, {1: new}, tokenizer)
    assert started
    until(lambda: not any(map(is_running, started)), 30)
