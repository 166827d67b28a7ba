"""What every backend must do. A test module subclasses Contract and gives it a `manager` fixture.

The manager must serve `contract_model(tokenizer)` in float32. It may be shared between tests, which put its weights
back themselves.
"""

import json
import re
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import PERSON, TASKS, plain_logprobs, tiny_model, validator

from rollout import BudgetError, Choice, JsonSchema, ModelError, Regex, Result, Task
from rollout.types import NO_VERSION, Sampling


def contract_model(tokenizer, seed=0):
    """It has tied embeddings, and the head size that every vLLM build has kernels for."""
    return tiny_model(tokenizer, seed=seed, head_dim=64, num_attention_heads=2, tie_word_embeddings=True)


def assert_true_logprobs(trajectory, models, tokenizer):
    """`models` maps versions to models. Each token must have its logprob under its own version."""
    versions = trajectory.versions
    assert (versions[: trajectory.prompt_length] == NO_VERSION).all()
    assert (np.diff(versions) >= 0).all()
    for version in set(versions[trajectory.prompt_length :].tolist()):
        expected, own = plain_logprobs(models[version], tokenizer, trajectory), versions == version
        np.testing.assert_allclose(trajectory.logprobs[own], expected[own], atol=2e-3)


class Contract:
    draws = 600  # for the test of the distribution
    long = 200  # tokens in a completion that an update must land in

    @pytest.fixture
    def reference(self, tokenizer):
        return contract_model(tokenizer)

    @pytest.fixture
    def restored(self, manager, reference):
        yield
        manager.update_weights(reference.state_dict())

    @pytest.mark.parametrize(
        "sampling", [{}, {"temperature": 0.6}, {"temperature": 1.3, "top_k": 6, "top_p": 0.8}], ids=str
    )
    def test_logprobs_are_those_of_a_plain_forward_pass(self, manager, reference, tokenizer, sampling):
        groups = manager.generate(TASKS, group_size=2, seed=0, **sampling)
        for task, group in zip(TASKS, groups, strict=True):
            assert [t.sample for t in group] == [0, 1]
            for t in group:
                assert len(t.completion_ids) <= task.budget
                assert_true_logprobs(t, {manager.version: reference}, tokenizer)
                np.testing.assert_array_equal(manager.trie.get(t.key).logprobs, t.logprobs)
        for t in groups[0]:
            validator(PERSON).validate(json.loads(t.text))
        assert all(re.fullmatch("[a-c]{2,6}( and [0-9])*", t.text) for t in groups[1])

    def test_the_tightest_budget_is_met_and_a_smaller_one_refused(self, manager):
        least = JsonSchema(PERSON).compile(manager.vocabulary).min_tokens
        for t in manager.generate([Task("a", JsonSchema(PERSON), least)], group_size=2, seed=0)[0]:
            validator(PERSON).validate(json.loads(t.text))
            assert (len(t.completion_ids), t.finish_reason) == (least, "budget")
        with pytest.raises(BudgetError, match=f"below the {least}"):
            manager.generate([Task("a", JsonSchema(PERSON), least - 1)])
        with pytest.raises(BudgetError, match="exceed"):
            manager.generate([Task("a", None, 5000)])

    def test_a_seed_repeats_and_a_group_varies(self, manager):
        task = Task("the answer is", Regex("[a-z]{6}"), 8)
        first, again, other = ([t.text for t in manager.generate([task], 3, seed)[0]] for seed in (1, 1, 2))
        assert first == again != other
        assert len(set(first)) == 3

    def test_samples_follow_their_logprobs(self, manager):
        (group,) = manager.generate([Task("value", Regex("[a-d]"), 2)], self.draws, seed=0, temperature=2.0)
        counts = Counter(t.text for t in group)
        chances = {t.text: np.exp(float(t.logprobs[t.prompt_length])) for t in group}
        expected = np.array([chances[text] for text in counts])
        assert expected.sum() > 0.9
        assert chisquare(list(counts.values()), expected / expected.sum() * self.draws).pvalue > 1e-3

    def test_a_stream_delivers_each_task_once_and_can_be_left(self, manager):
        tasks = [Task("a", Choice(["yes", "no"]), 1 if index == 2 else 6, id=f"t{index}") for index in range(5)]
        results = list(manager.stream(tasks, seed=0))
        assert sorted(result.task_id for result in results) == [task.id for task in tasks]
        assert [result.task_id for result in results if result.error] == ["t2"]
        left = manager.stream([tasks[0], Task("a", Regex("[a-z]{900}"), 1000)], seed=0)
        assert next(left).task_id == "t0"
        left.close()
        assert manager.generate(tasks[:1], seed=0)[0][0].text in ("yes", "no")

    def test_an_update_leaves_nothing_stale(self, manager, tokenizer, restored):
        tasks, new = [Task("the answer is yes no " * 40, Regex("[a-z]{5}"), 8)], contract_model(tokenizer, seed=1)
        manager.generate(tasks, seed=0)  # its prompt is long enough for a prefix cache
        before = manager.version
        assert manager.update_weights(new.state_dict()) == before + 1
        for t in manager.generate(tasks, 2, seed=0)[0]:
            assert_true_logprobs(t, {before + 1: new}, tokenizer)

    def test_a_refused_update_changes_nothing(self, manager, reference, tokenizer):
        before, weights = manager.version, contract_model(tokenizer, seed=1).state_dict()
        weights["model.norm.weight"][0] = torch.nan
        with pytest.raises(ModelError, match=r"model\.norm\.weight"):
            manager.update_weights(weights)
        del weights["model.norm.weight"]
        with pytest.raises(ModelError, match="lacks"):
            manager.update_weights(weights)
        assert_true_logprobs(manager.generate(TASKS[1:2], seed=0)[0][0], {before: reference}, tokenizer)

    def test_updates_land_in_mid_trajectory(self, manager, reference, tokenizer, restored):
        pattern = f"[a-z]{{{self.long}}}[0-9]"
        task, models = Task("the answer is", Regex(pattern), self.long + 4), {manager.version: reference}
        request = replace(manager.preparer.request("long", task, Sampling()), seeds=(1, 2, 3))
        others, mixed = [contract_model(tokenizer, seed) for seed in (1, 2, 3)], False
        with manager.background() as loop:
            for _ in range(10):
                future, pause = loop.submit(request), 0.01
                while not future.done():
                    time.sleep(pause := pause * 1.5)
                    model = others[manager.version % 3]
                    models[manager.update_weights(model.state_dict())] = model
                for t in manager.score(Result(0, "long", task, []), request, future.result()).result():
                    assert re.fullmatch(pattern, t.text)
                    assert_true_logprobs(t, models, tokenizer)
                    mixed |= t.oldest_version < t.versions[-1]
                if mixed:
                    break
        assert mixed

    def test_a_cancelled_request_holds_up_nobody(self, manager, reference, tokenizer):
        endless = manager.preparer.request("endless", Task("a", Regex("[a-z]{900}"), 1000), Sampling())
        with manager.background() as loop:
            future = loop.submit(replace(endless, seeds=(1, 2)))
            time.sleep(0.02)
            future.cancel()
            (group,) = manager.generate(TASKS[1:2], seed=0)
        assert_true_logprobs(group[0], {manager.version: reference}, tokenizer)
