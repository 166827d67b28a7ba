"""Starting Ray, and working on one that the user started."""

import os
import shutil
import signal

import peft
import psutil
import pytest
import ray
import torch
from contract import assert_true_logprobs
from ray.cluster_utils import Cluster
from ray_support import all_serving, inside, kill, pids, tasks, until
from support import tiny_model

from rollout import Regex, RolloutManager
from rollout.backends.ray import cluster
from rollout.errors import BackendError, InputError, ModelError
from trainer_hooks import sync_weights

SHORT = tasks(4, Regex("[a-z]{9}"), 12)


def test_a_private_ray_is_set_up_to_stay_on_loopback(monkeypatch):
    """With Ray's own defaults in force, so nothing here really starts, and nothing opens a socket."""
    from ray._private import node, ray_constants, services

    seen, start_api_server = {}, node.Node.start_api_server

    def init(address, **_):
        seen.update(os.environ, address=address, ip=services.get_node_ip_address(), api=node.Node.start_api_server)

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "outside")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    environment = dict(os.environ)
    with cluster.connected() as is_private:
        assert is_private
        assert dict(os.environ) == environment
        assert (services.get_node_ip_address(), node.Node.start_api_server) == ("outside", start_api_server)
    assert (seen["address"], seen["ip"]) == ("local", "127.0.0.1")
    assert seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == seen["RAY_USAGE_STATS_ENABLED"] == "0"
    assert seen["api"] is not start_api_server


@pytest.mark.parametrize(
    "option",
    [
        {"workers": 0},
        {"workers": 10**6},
        {"worker_backend": "ray"},
        {"server": "any"},
        {"choices": 0},
        {"max_retries": -1},
        {"gpus_per_worker": 1.5},
        {"cpus_per_worker": "2"},
        {"timeout": float("nan")},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_ray_starts(option):
    with pytest.raises(InputError, match=next(iter(option))):
        RolloutManager.from_pretrained("any", "ray", **option)
    assert not ray.is_initialized()


def test_it_joins_a_cluster_by_address_gives_each_worker_a_gpu_and_leaves_it_running(model_folder, tokenizer):
    """Two Ray nodes on this machine, whose GPUs exist only in Ray's accounts."""
    node = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 2**27}
    nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        nodes.add_node(**node)
        with RolloutManager.from_pretrained(model_folder, "ray", address=nodes.address, cpus_per_worker=2) as manager:
            assert inside(manager, lambda _: (len(ray.get_gpu_ids()), torch.get_num_threads())) == [(1, 2)] * 2
            assert len(set(inside(manager, lambda _: ray.get_runtime_context().get_node_id()))) == 2
            manager.update_weights((new := tiny_model(tokenizer, seed=1)).state_dict())
            for (trajectory,) in manager.generate(SHORT):
                assert_true_logprobs(trajectory, {1: new}, tokenizer)
        assert not ray.is_initialized()
        assert nodes.remaining_processes_alive()
    finally:
        nodes.shutdown()


class TestOnTheUsersRay:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def users_ray(cls):
        ray.init("local", num_cpus=2, include_dashboard=False)
        yield
        assert ray.is_initialized()
        until(lambda: ray.available_resources().get("CPU") == 2)
        ray.shutdown()

    def test_a_loaded_peft_model_is_copied_and_a_frozen_worker_misses_no_update(self, tokenizer):
        def adapted(seed):
            model = peft.get_peft_model(tiny_model(tokenizer), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
            return trained(model.eval(), seed)

        def trained(model, seed):
            torch.manual_seed(seed)
            for name, parameter in model.named_parameters():
                if "lora_" in name:
                    parameter.data.normal_(0, 0.2)
            return model

        model, models = adapted(0), {version: adapted(version) for version in (0, 1)}
        with RolloutManager.from_pretrained(model, "ray", tokenizer=tokenizer) as manager:
            trained(model, 1)
            groups = manager.generate(SHORT)
            frozen, _ = pids(manager)
            os.kill(frozen, signal.SIGSTOP)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(manager.backend.pool, "_timeout", 2)
                assert sync_weights(manager, model) == 1
            groups += manager.generate(SHORT)
            all_serving(manager)
            workers = pids(manager)
            assert not psutil.pid_exists(frozen)
            groups += manager.generate(SHORT)
        assert [t.oldest_version for (t,) in groups] == [0] * 4 + [1] * 8
        for (trajectory,) in groups:
            assert_true_logprobs(trajectory, models, tokenizer)
        until(lambda: not any(map(psutil.pid_exists, workers)), 20)

    def test_a_worker_does_not_come_back_with_other_weights_from_a_rewritten_folder(self, model_folder, tmp_path):
        shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
        with RolloutManager.from_pretrained(tmp_path, "ray", workers=1, max_retries=0) as manager:
            tiny_model(manager.tokenizer, seed=1).save_pretrained(tmp_path)
            (first,) = manager.backend.pool.members
            kill(*pids(manager))
            until(lambda: first not in manager.backend.pool.tend())
            with pytest.raises(BackendError, match=r"all workers are down.*has been rewritten"):
                manager.generate(SHORT)

    def test_a_model_that_cannot_be_loaded_is_the_workers_own_error(self, tmp_path):
        with pytest.raises(ModelError, match="cannot be loaded"):
            RolloutManager.from_pretrained(str(tmp_path), "ray", workers=1)
