import json
import re
import signal
import threading
import urllib.error
from typing import Literal

import numpy as np
import pytest
import vllm
from contract import assert_true_logprobs, contract_model
from support import TASKS, tiny_tokenizer
from vllm_support import INTERPRETED, Server, VllmContract

from rollout import Agent, BackendError, Regex, RolloutManager, Task, ToolEnvironment, Workflow
from rollout.vllm_plugin import NEWEST, release
from trainer_hooks import policy_logprobs


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


@pytest.fixture
def connect(folder, server, tokenizer):
    """Makes managers that start from the contract's weights, whatever an earlier test has left on the server."""
    managers = []

    def connect(**options):
        managers.append(RolloutManager.from_pretrained(folder, backend="vllm", server=server.url, **options))
        managers[-1].update_weights(contract_model(tokenizer).state_dict())
        return managers[-1]

    yield connect
    for manager in managers:
        manager.close()


class TestServed(VllmContract):
    @pytest.fixture(scope="class")
    @classmethod
    def manager(cls, folder, server):
        with RolloutManager.from_pretrained(folder, backend="vllm", server=server.url) as manager:
            yield manager


def test_preempted_requests_keep_their_masks(connect, server, tokenizer):
    manager, before = connect(), server.metric("num_preemptions_total")
    pattern, prompts = "[a-z]{60}[0-9]", [[5 + index] * 90 for index in range(12)]
    for (t,) in manager.generate([Task(prompt, Regex(pattern), 70) for prompt in prompts], seed=0):
        assert re.fullmatch(pattern, t.text)
        assert_true_logprobs(t, {1: contract_model(tokenizer)}, tokenizer)
    assert server.metric("num_preemptions_total") > before


def test_any_http_client_can_ask_for_the_mask(server, folder):
    def complete(spec, **fields):
        body = {"model": folder, "prompt": "a", "max_tokens": 6, "structured_outputs": {"choice": ["unused"]}}
        body |= {"vllm_xargs": {"reach_rollout": spec}}
        return server.post("/v1/completions", body | fields)["choices"]

    spec = json.dumps({"constraint": {"type": "regex", "pattern": "[a-z]+!"}})
    for choice in complete(spec, n=8, temperature=2, seed=0, top_k=0):
        assert re.fullmatch("[a-z]+!", choice["text"])
        assert choice["finish_reason"] == "stop"
    for wrong in ({"spec": "{"}, {"spec": spec, "max_tokens": 2}):
        with pytest.raises(urllib.error.HTTPError):
            complete(**wrong)
    assert complete(spec)[0]["text"].endswith("!")


def test_episodes_keep_their_exact_tokens(connect, tokenizer):
    def echo(digit: Literal[1, 2]):
        """Repeats it."""
        return digit

    workflow = Workflow({"start": {"echo": "done"}}, "start", "done")
    agent = Agent(connect(), ToolEnvironment([echo]), max_turns=2, workflow=workflow)
    (group,) = agent.generate([Task("a", Regex("[a-z]{3}"), 200)], 2, seed=0)
    for t, logprobs in zip(group, policy_logprobs(contract_model(tokenizer), tokenizer, group), strict=True):
        assert len(t.turns) == 2
        np.testing.assert_allclose(t.logprobs, logprobs.detach(), atol=2e-3)


def test_all_the_tokens_that_tie_under_top_k_are_counted(connect, tokenizer):
    manager, flat = connect(), contract_model(tokenizer)
    flat.model.norm.weight.data.zero_()
    manager.update_weights(flat.state_dict())
    ((t,),) = manager.generate([Task("a", Regex("[a-z]"), 2)], seed=0, top_k=1)
    kept = 1 if release(vllm.__version__) == NEWEST else 26  # the newest keeps exactly k
    assert t.kept[t.prompt_length] == kept
    assert t.logprobs[t.prompt_length] == pytest.approx(-np.log(kept), abs=1e-4)


def test_another_clients_weights_are_never_sampled_from(connect, folder, server):
    first, _ = connect(), connect()
    with pytest.raises(BackendError, match="holds other weights"):
        first.generate(TASKS[1:2])
    with (
        RolloutManager.from_pretrained(folder, backend="vllm", server=server.url) as fresh,
        pytest.raises(BackendError, match="call update_weights"),
    ):
        fresh.generate(TASKS[1:2])


def test_another_model_or_tokenizer_is_refused(folder, server, tmp_path, tokenizer):
    other = tiny_tokenizer()
    other.add_tokens(["extra"])
    with pytest.raises(BackendError, match="another tokenizer"):
        RolloutManager.from_pretrained(folder, backend="vllm", server=server.url, tokenizer=other)
    contract_model(tokenizer).save_pretrained(tmp_path)
    with pytest.raises(BackendError, match="serves"):
        RolloutManager.from_pretrained(tmp_path, backend="vllm", server=server.url, tokenizer=tokenizer)


def test_a_frozen_server_times_out_and_then_serves_again(connect, server):
    manager = connect(timeout=20 if INTERPRETED else 3, retries=1)
    server.signal(signal.SIGSTOP)
    try:
        with pytest.raises(BackendError, match=r"failed 2 times.*no answer in time"):
            manager.generate(TASKS[4:], seed=0)
    finally:
        server.signal(signal.SIGCONT)
    assert len(manager.generate(TASKS[4:], 2, seed=0)[0]) == 2


def test_a_restarted_server_gets_the_weights_again(connect, server, tokenizer):
    manager, new = connect(), contract_model(tokenizer, seed=5)
    version, results = manager.update_weights(new.state_dict()), []
    restart = threading.Thread(target=server.__enter__)
    tasks = [Task("a", Regex("[a-z]{20}" if index else "[a-z]"), 24, id=index) for index in range(6)]
    for result in manager.stream(tasks, 2, seed=0):
        if not results:
            server.__exit__()
            restart.start()
        results.append(result)
    restart.join()
    results += manager.stream([Task("a", Regex("[a-z]{3}"), 5, id=6)], 2)
    assert sorted(result.task_id for result in results) == list("0123456")
    for t in (t for result in results for t in result.group):
        assert_true_logprobs(t, {version: new}, tokenizer)


def test_the_probe_names_what_is_missing(folder, server):
    """Last, since it takes the module's server away."""
    with RolloutManager.from_pretrained(folder, backend="vllm", server=server.url) as manager:
        server.__exit__()
        with Server(folder, ["--enable-scale-out"], server.port):
            for _ in range(2):
                with pytest.raises(BackendError, match="--logprobs-mode processed_logprobs"):
                    manager.generate(TASKS[4:], temperature=0.5)
    with (
        Server(folder, VLLM_PLUGINS="") as bare,
        pytest.raises(BackendError, match="Install reach-rollout beside vLLM"),
    ):
        RolloutManager.from_pretrained(folder, backend="vllm", server=bare.url)
