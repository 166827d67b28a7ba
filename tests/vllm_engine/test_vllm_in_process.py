import json
import re

import pytest
import vllm
from contract import assert_true_logprobs, contract_model
from support import PERSON, validator
from vllm_support import ENGINE, VllmContract

from rollout import BackendError, InputError, JsonSchema, Regex, RolloutManager, Task
from rollout.backends.vllm import sampling_params
from rollout.backends.vllm.checks import check_reload
from rollout.vllm_plugin import NEWEST, release


class TestInProcess(VllmContract):
    @pytest.fixture(scope="class")
    @classmethod
    def manager(cls, folder):
        with RolloutManager.from_pretrained(folder, backend="vllm", async_scheduling=True, **ENGINE) as manager:
            yield manager

    @pytest.mark.parametrize(
        ("sampling", "cause"),
        [({"temperature": 0.001}, "temperatures"), ({"temperature": 3}, "temperatures"), ({"top_p": 0.9}, "top_k")],
    )
    def test_settings_that_vllm_would_change_are_refused(self, manager, sampling, cause):
        with pytest.raises(InputError, match=cause):
            manager.generate([Task("a", None, 4)], **sampling)

    def test_a_wrong_reload_is_noticed(self, manager, tokenizer, tmp_path):
        backend = manager.backend
        contract_model(tokenizer, seed=9).save_pretrained(tmp_path)
        with pytest.raises(BackendError, match="cannot update this model"):
            backend._wait(check_reload(backend._engine, backend.vocabulary, "llama", tmp_path))

    def test_an_update_needs_weights(self, manager):
        with pytest.raises(InputError, match="needs a state dict"):
            manager.update_weights()


def test_draft_tokens_are_masked_and_taken_back(folder, tokenizer):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    if release(vllm.__version__) < NEWEST:
        with pytest.raises(BackendError, match="refused the probe"):
            RolloutManager.from_pretrained(folder, backend="vllm", speculative_config=drafts, **ENGINE)
        return
    task = Task("yes no yes no yes 1 no", Regex("( yes| no){6} [0-9]"), 16)
    with RolloutManager.from_pretrained(folder, backend="vllm", speculative_config=drafts, **ENGINE) as manager:
        for t in manager.generate([task], 4, seed=0, temperature=1.5)[0]:
            assert re.fullmatch("( yes| no){6} [0-9]", t.text)
            assert_true_logprobs(t, {0: contract_model(tokenizer)}, tokenizer)


def test_the_plugin_serves_vllms_own_api(folder):
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm = LLM(folder, **ENGINE)
    ours, theirs, free = llm.generate(
        ["a"] * 3,
        [
            sampling_params(JsonSchema(PERSON), 24, n=2, seed=0),
            SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
            SamplingParams(max_tokens=5, ignore_eos=True),
        ],
    )
    llm.llm_engine.engine_core.shutdown()
    for output in ours.outputs:
        validator(PERSON).validate(json.loads(output.text))
        assert output.finish_reason == "stop"
    assert theirs.outputs[0].text in ("yes", "no")
    assert len(free.outputs[0].token_ids) == 5
