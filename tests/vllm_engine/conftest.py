"""Real vLLM, with whichever build is installed. `make test-vllm` runs these."""

import os

import pytest
from contract import contract_model

if not os.getenv("ROLLOUT_TESTS_ON_LOOPBACK"):
    pytest.exit("these tests start vLLM, so run them under tests/loopback.sh")
for name, value in {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}.items():
    os.environ.setdefault(name, value)


@pytest.fixture(scope="session")
def folder(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model = contract_model(tokenizer)
    model.generation_config.update(do_sample=True, temperature=0.3, top_k=2, repetition_penalty=1.5)  # to be ignored
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)
