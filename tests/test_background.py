"""Sampling in the background: updates, failures and clean-up."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
from contract import assert_true_logprobs
from peft import LoraConfig, get_peft_model
from support import TASKS, tiny_model

from rollout import BackendError, ModelError, Regex, RolloutError, RolloutManager, Task
from rollout.backends.loop import LoopSession, SamplingLoop
from rollout.recording import to_trajectory
from rollout.types import Sampling


def request(manager, task, seeds, **fields):
    return replace(manager.preparer.request("t", task, Sampling()), seeds=tuple(seeds), **fields)


@pytest.mark.parametrize("steps", range(1, 40, 3))
def test_no_shared_slot_outlives_an_update(tokenizer, steps):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer), tokenizer=tokenizer, max_samples=4)
    models, done = {0: tiny_model(tokenizer), 1: tiny_model(tokenizer, seed=1)}, {}
    first = request(manager, Task([10, 11, 12], Regex("[a-c]{1,30}"), 31), range(9, 15), continues=True)  # in parts
    later = request(manager, Task([10, 11, 12, 13], Regex("[a-z]{5}"), 6), [1])
    waiting = [first]
    with manager.backend.session() as session:
        for step in range(200):
            if step == steps:
                session.interrupt()
                manager.backend.update_weights(models[1].state_dict(), 1)
                waiting.append(later)
            done.update(session.step(lambda: waiting.pop() if waiting else None))
    for asked in (first, later):
        for sample in done[asked]:
            assert_true_logprobs(to_trajectory("t", 0, asked, sample, manager.vocabulary), models, tokenizer)


def test_an_update_cannot_change_what_a_copys_adapters_do(tokenizer):
    model = get_peft_model(tiny_model(tokenizer), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    with manager.background():
        model.merge_adapter()
        with pytest.raises(ModelError, match="adapters have been merged"):
            manager.update_weights(model.state_dict())
        model.unmerge_adapter()
        assert manager.update_weights() == 1
        assert_true_logprobs(manager.generate(TASKS[1:2], seed=0)[0][0], {1: model}, tokenizer)


def test_a_hook_on_the_output_layer_reaches_narrow_masks(tokenizer):
    model = tiny_model(tokenizer)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer)
    assert_true_logprobs(manager.generate(TASKS[1:2], seed=0)[0][0], {0: model}, tokenizer)


def test_a_copy_is_never_promised_where_there_is_none(manager):
    with manager.background(snapshot=False), pytest.raises(RolloutError, match="from the model itself"):
        manager.background().__enter__()


def test_an_open_stream_does_not_keep_the_loop_from_closing(manager):
    with pytest.raises(KeyError), manager.background() as loop:
        stream = manager.stream(TASKS)
        next(stream)
        raise KeyError
    stream.close()
    assert "stopped" in str(loop.submit(request(manager, TASKS[0], [0])).exception())
    assert len(manager.generate(TASKS[:1])) == 1


def test_one_requests_failure_spares_the_others(manager):
    inner = [Future(), Future()]
    session = LoopSession(lambda asked: inner[asked.seeds[0]])
    loop = SamplingLoop(SimpleNamespace(session=lambda _: nullcontext(session)))
    failing, sound = (loop.submit(request(manager, TASKS[0], [index])) for index in (0, 1))
    inner[0].set_exception(BackendError("this one"))
    assert "this one" in str(failing.exception())
    inner[1].set_result([])
    assert sound.result() == []
    loop.close()
