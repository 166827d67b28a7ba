import pytest
from contract import Contract, contract_model

from rollout import RolloutManager


class TestEmbedded(Contract):
    @pytest.fixture(params=[{}, {"max_step_tokens": 7, "max_samples": 2}], ids=["roomy", "cramped"])
    def manager(self, tokenizer, request):
        return RolloutManager.from_pretrained(contract_model(tokenizer), tokenizer=tokenizer, **request.param)
