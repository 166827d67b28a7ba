import shutil
from importlib.metadata import distribution

import pytest
from support import SMOL, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer, LlamaTokenizer

from rollout import RolloutManager


@pytest.fixture(scope="session")
def smol():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """Mistral 7B's vocabulary, which has byte fallback."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    model = distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(model, folder / "tokenizer.model")
    return LlamaTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session", params=["smol", "sentencepiece"])
def real_tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model(tokenizer):
    """Shared by many tests, so they must not change it."""
    return tiny_model(tokenizer)


@pytest.fixture
def manager(model, tokenizer):
    return RolloutManager.from_pretrained(model, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def model_folder(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
