import asyncio
import gc
import itertools
import json
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from support import PERSON, plain_logprobs, tiny_model, validator

from rollout import (
    BudgetError,
    Choice,
    ConstraintError,
    InputError,
    JsonSchema,
    ModelError,
    Regex,
    Rewards,
    RolloutError,
    RolloutManager,
    Source,
    Task,
    ToolCalls,
    TrajectoryTrie,
)
from rollout.hashing import stable_hash, uniforms
from rollout.types import Sampling

CHAT = [{"role": "user", "content": "Who?"}]
TASK = Task(CHAT, JsonSchema(PERSON), 24)


def test_a_trajectory_is_aligned_valid_and_recorded(manager, tokenizer):
    (group,) = manager.generate([TASK], group_size=5, seed=0)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert [(t.task_id, t.sample) for t in group] == [("0", i) for i in range(5)]
    for t in group:
        validator(PERSON).validate(json.loads(t.text))
        assert t.token_ids[: t.prompt_length].tolist() == prompt
        assert t.text == tokenizer.decode(t.completion_ids[:-1])
        assert len(t.completion_ids) <= 24
        assert t.versions.tolist() == [-1] * len(prompt) + [0] * len(t.completion_ids)
        assert set(t.sources[len(prompt) :]) == {Source.SAMPLED, Source.FORCED}
        assert np.array_equal(t.logprobs < 0, t.loss_mask == 1)
        for stored, delivered in zip(
            manager.trie.get(t.key), (t.token_ids, t.logprobs, t.loss_mask, t.versions), strict=True
        ):
            np.testing.assert_array_equal(stored, delivered, strict=True)


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        (Task("a", JsonSchema(PERSON), 3, id="x"), BudgetError, r"task x: budget 3 is below the \d+ tokens"),
        (Task([9] * 1000, None, 25), BudgetError, "task 1: a prompt of 1000 tokens and a budget of 25 .* 1024"),
        (Task("a", Regex(r"(a)\1")), ConstraintError, "task 1: .*backreference"),
        (Task("a", PERSON), InputError, "wrap it in JsonSchema"),
        (Task(""), InputError, "no tokens"),
        (Task([10**6]), InputError, "token 1000000"),
        (Task([{"content": "a"}]), InputError, "role"),
        (Task("\ud800"), InputError, "surrogate"),
        (Task("a", columns={"completions": 1}), InputError, "completions"),
    ],
)
def test_a_bad_task_is_refused_before_any_sampling(manager, task, error, message):
    with pytest.raises(error, match=message):
        manager.generate([TASK, task])
    assert not len(manager.trie)


@pytest.mark.parametrize(
    "options", [{"group_size": 0}, {"temperature": 0}, {"top_k": 0}, {"top_p": 1.5}, {"seed": "a"}]
)
def test_bad_settings_are_named(manager, options):
    with pytest.raises(InputError, match=next(iter(options))):
        manager.generate([TASK], **options)


def test_a_stream_reports_each_task_once(manager):
    tasks = [Task("a", JsonSchema(PERSON), 2 if i % 3 == 0 else 20) for i in range(10)]
    results = sorted(manager.stream(tasks, group_size=2), key=lambda result: result.index)
    assert [(r.index, len(r.group), type(r.error)) for r in results] == [
        (i, 0, BudgetError) if i % 3 == 0 else (i, 2, type(None)) for i in range(10)
    ]


@pytest.mark.parametrize("constraint", [None, Choice(["forced"])])
def test_a_stream_reads_tasks_only_as_it_has_room(model, tokenizer, constraint):
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, max_samples=4)
    manager.vocabulary = manager.backend.vocabulary = type(manager.vocabulary)(
        manager.vocabulary.tokens, [0], encode=tokenizer.encode
    )
    count = itertools.count()
    stream = manager.stream(Task("a", constraint, 9, id=i) for i in count)
    next(stream)
    assert next(count) < 10
    with pytest.raises(RolloutError, match="middle of a stream"):
        manager.update_weights()
    stream.close()
    assert manager.update_weights() == 1


def test_repeated_tasks_and_unseeded_calls_get_fresh_samples(manager):
    for task in (Task("a", None, 9), Task("a", None, 9, id="same")):
        first, second = manager.generate([task, task], seed=0)
        assert first[0].text != second[0].text
    assert len({manager.generate([Task("a", None, 30)], 3)[0][0].text for _ in range(4)}) > 1


def test_an_endless_call_holds_no_memory_for_a_task_yet_knows_its_repeats(manager):
    tasks = itertools.chain((Task([5], None, 9, id=n) for n in range(2000)), [Task([5], None, 9, id=0)])
    requests = (request for _, request in manager.preparer.prepare(tasks, 1, 7, Sampling()))
    first = next(requests)
    tracemalloc.start()
    (last,) = itertools.islice(requests, 1999, 2000)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000
    assert [first.seeds, last.seeds] == [(stable_hash(7, stable_hash("0"), repeat, 0),) for repeat in (1, 2)]


def test_weights_beside_a_rewards_object_are_refused(manager):
    with pytest.raises(InputError, match="reward_weights"):
        RolloutManager(manager.backend, reward_funcs=Rewards(lambda **_: [1]), reward_weights=[2])


def test_hashes_never_change():
    assert stable_hash("task", 1) == int.from_bytes(bytes.fromhex("d1ae27452d010e91"), "little")
    first = uniforms(np.array([1234567], np.uint64), np.array([0], np.uint64))[0]
    assert first == (6457827717110365317 >> 11) / 2**53  # SplitMix64's reference output for this seed


def test_text_parts_are_joined_for_a_template_that_takes_strings(manager):
    parts = [{"type": "text", "text": "yes"}, {"type": "text", "text": "no"}]
    tasks = [Task([{"role": "user", "content": content}], None, 1) for content in (parts, "yes\nno")]
    (listed,), (plain,) = manager.generate(tasks)
    assert listed.token_ids[:-1].tolist() == plain.token_ids[:-1].tolist()
    with pytest.raises(InputError, match="takes only text"):
        manager.generate([Task([{"role": "user", "content": [{"type": "audio"}]}])])


def test_tools_reach_the_chat_template(manager, tokenizer):
    ((t,),) = manager.generate([Task(CHAT, ToolCalls([{"name": "clock"}]), 80)])
    assert tokenizer.decode(t.token_ids).startswith("clock;")


def test_rewards_have_trls_signature(model, tokenizer):
    seen = {}

    def length(prompts, completions, completion_ids, answer, **_):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, answer=answer)
        return np.array([len(ids) for ids in completion_ids])

    async def first_only(completions, **_):
        return [1.0] + [None] * (len(completions) - 1)

    manager = RolloutManager.from_pretrained(
        model, tokenizer=tokenizer, reward_funcs=[length, first_only], reward_weights=[2, 0.5]
    )
    ((a, b),) = manager.generate([Task(CHAT, None, 6, columns={"answer": 42})], group_size=2, seed=0)
    assert seen == {
        "prompts": [CHAT, CHAT],
        "completions": [[{"role": "assistant", "content": t.text}] for t in (a, b)],
        "ids": [t.completion_ids.tolist() for t in (a, b)],
        "answer": [42, 42],
    }
    assert (a.reward, b.reward) == (2 * len(a.completion_ids) + 0.5, 2 * len(b.completion_ids))
    assert b.rewards == {"length": len(b.completion_ids), "first_only": None}
    ((t,),) = manager.generate([Task("a", None, 6, columns={"answer": 1})])
    assert seen["completions"] == [t.text]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda **_: 1 / 0, "ZeroDivision"),
        (lambda **_: [1.0], "list of 2"),
        (lambda **_: [np.inf, np.nan], "finite"),
        (lambda **_: ["1", "1"], "finite"),
    ],
)
def test_a_failed_reward_is_reported_and_never_zero(model, tokenizer, reward, cause):
    (group,) = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=reward).generate([TASK], 2)
    assert [(t.reward, cause in t.error) for t in group] == [(None, True)] * 2


@pytest.mark.parametrize("tied", [False, True])
def test_an_update_reaches_the_samples_and_collects_the_trie(tokenizer, tied):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer, tie_word_embeddings=tied), tokenizer=tokenizer)
    ((old,),) = manager.generate([TASK], seed=0)
    before = old.logprobs.copy()
    for version in (1, 2):
        assert old.key in manager.trie
        newer = tiny_model(tokenizer, seed=version, tie_word_embeddings=tied)
        weights = {name: value for name, value in newer.state_dict().items() if not tied or name != "lm_head.weight"}
        assert manager.update_weights(weights) == version
        ((t,),) = manager.generate([TASK], seed=0)
        assert set(t.versions[t.prompt_length :]) == {version}
        np.testing.assert_allclose(t.logprobs, plain_logprobs(newer, tokenizer, t), atol=1e-4)
    assert old.key not in manager.trie
    assert np.array_equal(old.logprobs, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.zeros(1)}, "no weight called 'extra'"),
        ({"model.norm.weight": torch.zeros(1)}, "shape"),
        ({"model.norm.weight": torch.full((64,), torch.inf)}, "not finite"),
        ({"model.norm.weight": None}, "lacks 'model.norm.weight'"),
        ({"lm_head.weight": torch.zeros(351, 64)}, "tied"),
    ],
)
def test_a_refused_update_changes_nothing(tokenizer, change, message):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer, tie_word_embeddings=True), tokenizer=tokenizer)
    ((before,),) = manager.generate([TASK], seed=0)
    weights = tiny_model(tokenizer, seed=1, tie_word_embeddings=True).state_dict() | change
    with pytest.raises(ModelError, match=message):
        manager.update_weights({name: value for name, value in weights.items() if value is not None})
    assert manager.version == 0
    assert np.array_equal(manager.generate([TASK], seed=0)[0][0].logprobs, before.logprobs)


def test_an_update_from_another_thread_waits_for_the_call(tokenizer):
    models = [tiny_model(tokenizer, seed=seed) for seed in (0, 1)]
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer), tokenizer=tokenizer, max_samples=1)
    stream = manager.stream([TASK] * 4)
    results = [next(stream)]
    update = threading.Thread(target=manager.update_weights, args=[models[1].state_dict()])
    update.start()
    results += stream
    update.join()
    for t in [result.group[0] for result in results] + manager.generate([TASK])[0]:
        np.testing.assert_allclose(t.logprobs, plain_logprobs(models[t.versions[-1]], tokenizer, t), atol=1e-4)
    assert (results[-1].group[0].versions[-1], manager.version) == (0, 1)


def test_a_trajectory_too_large_for_the_trie_is_still_delivered(model, tokenizer):
    ((t,),) = RolloutManager.from_pretrained(model, tokenizer=tokenizer, trie=TrajectoryTrie(max_tokens=5)).generate(
        [TASK]
    )
    assert t.key is None
    assert t.text.startswith("{")


def test_async_rewards_keep_one_loop_even_inside_another(model, tokenizer):
    async def loop_id(completions, **_):
        return [id(asyncio.get_running_loop())] * len(completions)

    async def notebook():
        return manager.generate([TASK] * 2)

    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=loop_id)
    (first,), (second,) = asyncio.run(notebook())
    assert first.reward == second.reward > 0


def test_a_long_run_of_refusals_is_not_held_back(manager):
    read = itertools.count()
    stream = manager.stream(TASK if n % 700 == 699 else "not a task" for n, _ in zip(range(1500), read, strict=False))
    results = [next(stream)]
    assert next(read) < 300
    results += stream
    assert sorted(result.index for result in results) == list(range(1500))
    assert {result.index for result in results if result.group} == {699, 1399}
