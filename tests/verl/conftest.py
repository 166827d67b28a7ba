"""Gives verl a CPU platform, which it reads on import."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent
if not os.getenv("ROLLOUT_TESTS_ON_LOOPBACK"):
    pytest.exit("these tests start Ray, so run them under tests/loopback.sh")
os.environ.update(
    TORCHDYNAMO_DISABLE="1",
    VERL_USE_EXTERNAL_MODULES="cpu_platform",
    VERL_PLATFORM="cpu",
    PYTHONPATH=os.pathsep.join([str(HERE), str(HERE.parent)]),  # for Ray's workers
)


@pytest.fixture(scope="session", autouse=True)
def process_group(tmp_path_factory):
    import torch.distributed as distributed

    distributed.init_process_group("gloo", f"file://{tmp_path_factory.mktemp('gloo')}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture(scope="session")
def tokenizer():
    """With one end token, so that most completions end on a forced one."""
    from support import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|done|>", "<|end|>")
    return tokenizer
