import pytest
from contract import Contract, assert_true_logprobs, contract_model
from support import TASKS

from rollout import RolloutManager


@pytest.fixture(scope="module")
def manager(tokenizer):
    with RolloutManager.from_pretrained(contract_model(tokenizer), "ray", workers=2, tokenizer=tokenizer) as manager:
        yield manager


class TestRay(Contract):
    def test_a_loaded_model_that_was_changed_in_place_is_sent_again(self, manager, tokenizer, restored):
        new = contract_model(tokenizer, seed=5)
        manager.backend._source.load_state_dict(new.state_dict())
        version = manager.update_weights()
        for (trajectory,) in manager.generate(TASKS, seed=0):
            assert_true_logprobs(trajectory, {version: new}, tokenizer)
