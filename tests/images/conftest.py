import pytest
from vision import tiny_processor, tiny_vlm

from rollout import RolloutManager


@pytest.fixture(scope="session")
def processor():
    return tiny_processor()


@pytest.fixture(scope="session")
def vlm(processor):
    """Shared by many tests, so they must not change it."""
    return tiny_vlm(processor)


@pytest.fixture
def seeing(vlm, processor):
    return RolloutManager.from_pretrained(vlm, processor=processor)


@pytest.fixture(scope="session")
def vlm_folder(vlm, processor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    vlm.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
