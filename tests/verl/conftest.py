"""Keeps Ray on loopback and gives verl a CPU platform. Both read their settings on import."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # or Ray finds its address by pointing a socket at an outside one
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    VERL_USE_EXTERNAL_MODULES="cpu_platform",
    VERL_PLATFORM="cpu",
    PYTHONPATH=os.pathsep.join([str(HERE), str(HERE.parent)]),  # for Ray's workers
)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Unless its home has this file, Ray asks cloud metadata services where it runs, even with reporting off."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.getenv("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("HOME", str(folder))
        yield folder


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
