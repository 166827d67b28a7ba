"""The vLLM backend's behaviour that needs no engine. tests/vllm_engine has the rest."""

import socket

import pytest

from rollout import BackendError, InputError, Regex, RolloutManager
from rollout.backends.vllm.checks import checked_sample
from rollout.backends.vllm.engines import Completion


def test_a_server_that_is_down_is_named(model_folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(BackendError, match=f"{url}/v1/models failed 1 times"):
            RolloutManager.from_pretrained(model_folder, backend="vllm", server=url, retries=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"server": "localhost:8000"}, "must be a URL"),
        ({"server": "http://127.0.0.1:1", "max_model_len": 5}, "max_model_len can be set only"),
        ({"server": "http://127.0.0.1:1", "weights_dir": "missing"}, "not a folder"),
    ],
)
def test_wrong_options_are_refused(model_folder, options, cause):
    with pytest.raises(InputError, match=cause):
        RolloutManager.from_pretrained(model_folder, backend="vllm", **options)


@pytest.mark.parametrize(
    ("text", "logprobs", "cause"),
    [
        ("c!", [-1, 0], "broke the constraint"),
        ("a!", [-1, -0.5], "one of 1 allowed"),
        ("a!", [-9999, 0], "logprob -9999"),
        ("a!", [float("nan"), 0], "logprob nan"),
        ("a!", [2.5, 0], "logprob 2.5"),
        ("a!", [-1, 0], "early"),
        ("a!", [-1], "for each token"),
    ],
)
def test_a_wrong_result_is_never_delivered(tokenizer, text, logprobs, cause):
    ids = tokenizer.convert_tokens_to_ids(list(text))
    reply = Completion(ids, logprobs, [1, 1], ["default"] * 2, "length")
    with pytest.raises(BackendError, match=cause):
        checked_sample(Regex("[ab]!").compile(tokenizer).start(3), [], reply, [0, 0], False)
