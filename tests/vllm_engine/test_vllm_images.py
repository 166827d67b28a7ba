from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest
import vllm
from vision import IMAGE_TASKS, assert_plain, tiny_processor, tiny_vlm
from vllm_support import ENGINE, FLAGS, INTERPRETED, Server

from rollout import BackendError, Regex, RolloutManager
from rollout.types import Sampling
from rollout.vllm_plugin import release
from trainer_hooks import policy_logprobs

ONE_TILE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def processor():
    return tiny_processor()


@pytest.fixture(scope="module")
def vlm_folder(processor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    tiny_vlm(processor).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def assert_true_before_and_after_an_update(manager, processor, **options):
    for seed in range(2):
        model = tiny_vlm(processor, seed=seed)
        if seed:
            manager.update_weights(model.state_dict())
        for task, group in zip(IMAGE_TASKS, manager.generate(IMAGE_TASKS, 2, seed=0), strict=True):
            for t, found in zip(group, policy_logprobs(model, processor, group), strict=True):
                assert_plain(model, processor, task.prompt, t, 1e-3, **options)
                np.testing.assert_allclose(found.detach(), t.logprobs, atol=1e-3)


def test_in_process(vlm_folder, processor):
    with RolloutManager.from_pretrained(vlm_folder, "vllm", processor_kwargs=ONE_TILE, **ENGINE) as manager:
        assert_true_before_and_after_an_update(manager, processor, **ONE_TILE)

        task, models = replace(IMAGE_TASKS[2], constraint=Regex("[0-9]{150}"), budget=151), {}
        ((result, request),) = manager.preparer.prepare([task], 1, 0, Sampling())
        choices = [tiny_vlm(processor, seed=seed) for seed in range(2)]
        models[manager.version] = choices[1]
        with manager.background() as loop:
            pending = loop.submit(request)
            while not wait([pending], 3 if INTERPRETED else 0.2).done:
                model = choices[(manager.version + 1) % 2]
                models[manager.update_weights(model.state_dict())] = model
        (t,) = manager.score(result, request, pending.result()).result()
        versions = set(t.versions[t.prompt_length :])
        assert len(versions) > 1
        for number in versions:
            assert_plain(models[number], processor, task.prompt, t, 1e-3, t.versions == number, **ONE_TILE)


def test_served(vlm_folder, processor):
    takes_options = release(vllm.__version__) >= (0, 36)
    with Server(vlm_folder, FLAGS + ["--trust-request-mm-kwargs"] * takes_options) as server:
        with RolloutManager.from_pretrained(
            vlm_folder, "vllm", server=server.url, processor_kwargs=ONE_TILE
        ) as manager:
            if takes_options:
                assert_plain(
                    tiny_vlm(processor),
                    processor,
                    IMAGE_TASKS[2].prompt,
                    manager.generate(IMAGE_TASKS[2:3])[0][0],
                    1e-3,
                    **ONE_TILE,
                )
            else:
                with pytest.raises(BackendError, match="ignores a request's processor_kwargs"):
                    manager.generate(IMAGE_TASKS[:1])
        with RolloutManager.from_pretrained(vlm_folder, "vllm", server=server.url) as manager:
            assert_true_before_and_after_an_update(manager, processor)
            manager.processor.image_processor.do_image_splitting = False  # as if the server had other settings
            with pytest.raises(BackendError, match="expanded a prompt's images to other tokens"):
                manager.generate(IMAGE_TASKS[3:4])
