"""Two real workers on a Ray that the backend starts. The tests share them, since each start takes seconds."""

import copy
import os
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray
import torch
from contract import assert_true_logprobs
from ray_support import all_serving, inside, is_running, kill, pids, tasks, until
from support import TASKS, tiny_model

from rollout import Regex, RolloutManager
from rollout.errors import BackendError, InputError, ModelError
from rollout.hashing import buckets
from rollout.types import Sampling


@pytest.fixture(scope="module")
def shared(model_folder):
    environment, before = dict(os.environ), set(psutil.Process().children(recursive=True))
    with RolloutManager.from_pretrained(model_folder, "ray", workers=2, max_samples=8, max_retries=1) as manager:
        assert dict(os.environ) == environment
        yield manager
        started = set(psutil.Process().children(recursive=True)) - before
    assert not ray.is_initialized()
    until(lambda: not any(map(is_running, started)), 20)
    with pytest.raises(BackendError, match="have been closed"):
        manager.generate(TASKS)
    assert not ray.is_initialized()


@pytest.fixture(scope="module")
def models(model):
    """By version."""
    return {0: model}


@pytest.fixture
def manager(shared):
    all_serving(shared)
    return shared


def update(manager, models):
    new = tiny_model(manager.tokenizer, seed=manager.version + 1)
    models[manager.update_weights(new.state_dict())] = new


def request_for(manager, task, **changes):
    return replace(manager.preparer.request(task.id, task, Sampling()), **{"seeds": (1, 2)} | changes)


def test_the_private_ray_listens_only_on_loopback_and_has_no_process_that_reports(manager):
    processes = list(filter(is_running, psutil.Process().children(recursive=True)))
    listening = [
        c.laddr.ip for p in (psutil.Process(), *processes) for c in p.net_connections() if c.status == "LISTEN"
    ]
    assert listening
    assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [p for p in processes if any(part.endswith("dashboard.py") for part in p.cmdline())]
    assert {psutil.Process(pid).nice() for pid in pids(manager)} == {psutil.Process().nice()}
    assert inside(manager, lambda _: (os.environ["HOME"], torch.get_num_threads())) == 2 * [
        (os.environ["HOME"], max(1, torch.get_num_threads() // 2))
    ]


def test_workers_sample_what_one_embedded_backend_does(manager, models, tokenizer):
    alone = RolloutManager.from_pretrained(models[manager.version], tokenizer=tokenizer)
    for ours, theirs in zip(manager.generate(TASKS, 4, seed=3), alone.generate(TASKS, 4, seed=3), strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a.token_ids.tolist(), a.text, a.finish_reason) == (b.token_ids.tolist(), b.text, b.finish_reason)
            np.testing.assert_allclose(a.logprobs, b.logprobs, atol=2e-4)


def test_a_kill_and_updates_in_mid_run_lose_and_duplicate_nothing(manager, models, tokenizer):
    """The second update comes while the killed worker starts again, so it must catch up twice over."""
    update(manager, models)
    first, (victim, survivor), results = manager.version, pids(manager), []
    with manager.background() as loop:
        stream = manager.stream(tasks(24), 2, seed=0)
        results.append(next(stream))
        assert all(inside(manager, lambda worker: len(worker._loop._running)))
        kill(victim)
        results += [next(stream) for _ in range(3)]
        models[first + 1] = tiny_model(tokenizer, seed=100)
        loop.update_weights(models[first + 1].state_dict(), first + 1)
        results += stream
    assert sorted(result.index for result in results) == list(range(24))
    trajectories = [t for result in results for t in result.group]
    assert len({(t.task_id, t.sample) for t in trajectories}) == len(trajectories) == 48
    assert any({first, first + 1} <= set(t.versions) for t in trajectories)

    all_serving(manager)
    assert victim not in pids(manager)
    assert survivor in pids(manager)
    assert inside(manager, lambda worker: worker._backend.version) == [first + 1] * 2
    later = [t for group in manager.generate(tasks(4, Regex("[a-z]{9}"), 12), 2) for t in group]
    assert {t.oldest_version for t in later} == {first + 1}
    for trajectory in trajectories + later:
        assert_true_logprobs(trajectory, models, tokenizer)


@pytest.mark.parametrize("fault", [torch.full((64,), torch.nan), torch.zeros(3), torch.zeros(64, device="meta"), "x"])
def test_a_refused_update_changes_nothing_anywhere(manager, models, tokenizer, fault):
    version, before = manager.version, pids(manager)
    with pytest.raises(ModelError, match=r"model\.norm\.weight"):
        manager.update_weights(tiny_model(tokenizer, seed=99).state_dict() | {"model.norm.weight": fault})
    assert (manager.version, pids(manager)) == (version, before)
    for (trajectory,) in manager.generate(tasks(4, Regex("[a-z]{9}"), 12)):
        assert_true_logprobs(trajectory, {version: models[version]}, tokenizer)


def test_an_update_needs_weights_if_the_model_came_by_name(manager):
    with pytest.raises(InputError, match="needs a state dict"):
        manager.update_weights()


def test_weights_of_any_layout_and_dtype_arrive_and_are_not_shared_with_the_caller(manager, models, tokenizer):
    new = tiny_model(tokenizer, seed=50).bfloat16()
    weights = {name: value.t().contiguous().t() for name, value in new.state_dict().items()}
    models[manager.update_weights(weights)] = copy.deepcopy(new).float()
    models[manager.version].model.rotary_emb = models[0].model.rotary_emb  # not a weight, so it was never rounded
    for value in weights.values():
        value.zero_()
    for (trajectory,) in manager.generate(tasks(4, Regex("[a-z]{9}"), 12)):
        assert_true_logprobs(trajectory, models, tokenizer)


def test_old_weights_leave_the_object_store(manager, models):
    def references(_=None):
        return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())

    update(manager, models)
    before, model = references() + sum(inside(manager, references)), models[manager.version]
    for _ in range(40):
        models[manager.update_weights(model.state_dict())] = model
        manager.generate(TASKS[-1:])
    until(lambda: references() + sum(inside(manager, references)) <= before + 2, 20)


def test_groups_spread_episodes_stay_and_cancelling_stops_the_work(manager):
    def held():
        return inside(manager, lambda worker: len(worker._loop._running) + len(worker._loop._waiting))

    (task,) = tasks(1, Regex("[a-z]{900}"), 901)
    for continues, expected in [(False, [2, 2]), (True, [4, 0] if buckets(task.id, 2)[0] == 0 else [0, 4])]:
        requests = [request_for(manager, task, continues=continues, on_tokens=(x for x in ()).send) for _ in range(4)]
        with manager.backend.session() as session:
            session.step(lambda requests=requests: requests.pop() if requests else None)
            assert held() == expected
        until(lambda: held() == [0, 0])


def test_a_task_that_kills_its_workers_ends_in_an_error_and_the_manager_recovers(manager, models, tokenizer):
    driver = os.getpid()

    class Deadly(Regex):
        def compile(self, tokenizer):
            return super().compile(tokenizer) if os.getpid() == driver else os._exit(1)

    before = pids(manager)
    with pytest.raises(BackendError, match="task task-0: the worker was lost in each of 2 tries"):
        manager.generate(tasks(1, Deadly("a+"), 4))
    update(manager, models)  # while none is up
    for (trajectory,) in manager.generate(tasks(4, Regex("[a-z]{9}"), 12)):
        assert_true_logprobs(trajectory, {manager.version: models[manager.version]}, tokenizer)
    assert not set(before) & set(pids(manager))


def test_missing_resources_are_an_error_that_leaves_the_shared_ray_running(manager, model_folder):
    with pytest.raises(BackendError, match=r"no room for 2 workers .* gpus_per_worker=64 .* it has \d+ CPUs"):
        RolloutManager.from_pretrained(model_folder, "ray", gpus_per_worker=64, resource_timeout=0.2)
    with pytest.raises(InputError, match="already connected"):
        RolloutManager.from_pretrained(model_folder, "ray", address="127.0.0.1:1")
    assert len(manager.generate(TASKS)) == len(TASKS)
