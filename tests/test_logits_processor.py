"""The processor inside real `generate` calls."""

import re

import pytest
import torch
from support import PERSON, tiny_model
from transformers import SuppressTokensLogitsProcessor

from rollout import BudgetError, Choice, ConstraintError, InputError, JsonSchema, ReachabilityLogitsProcessor, Regex

PATTERN = "(yes |no ){1,9}[0-9]{2,}!"
PROMPTS = ["is", "the answer is yes no yes no 12! yes no"]


def generate(model, tokenizer, processors, prompts, **options):
    inputs = (
        tokenizer(prompts, return_tensors="pt", padding=True) if isinstance(prompts, list) else {"input_ids": prompts}
    )
    torch.manual_seed(0)
    options = {"max_new_tokens": processors[0].max_new_tokens, **options}
    output = model.generate(**inputs, logits_processor=processors, **options)
    return output, output[:, inputs["input_ids"].shape[1] :].tolist()


def text_of(row, budget, tokenizer):
    length = next(at for at, token in enumerate(row) if token in (0, 2))
    assert length < budget
    assert set(row[length:]) <= {0, 2}
    return tokenizer.decode(row[:length])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 4, "top_k": 2},
        {"do_sample": True, "top_p": 0.5, "repetition_penalty": 1.3},
        {"num_beams": 4, "num_return_sequences": 2},
        {"num_beams": 3, "do_sample": True},
    ],
)
def test_each_row_follows_its_own_constraint_and_budget(model, tokenizer, options):
    patterns, budgets = [PATTERN, "a|bc|def"], [14, 4]
    processor = ReachabilityLogitsProcessor(tokenizer, [Regex(p) for p in patterns], budgets)
    _, rows = generate(model, tokenizer, [processor], PROMPTS, **options)
    for index, row in enumerate(rows):
        prompt = index * 2 // len(rows)
        assert re.fullmatch(patterns[prompt], text_of(row, budgets[prompt], tokenizer))


def test_greedy_generation_equals_the_managers(model, tokenizer, manager):
    from rollout import Task

    processor = ReachabilityLogitsProcessor(tokenizer, JsonSchema(PERSON), 25, model=model)
    _, rows = generate(model, tokenizer, [processor], PROMPTS)
    groups = manager.generate([Task(prompt, JsonSchema(PERSON), 25) for prompt in PROMPTS], top_k=1)
    assert [text_of(row, 25, tokenizer) for row in rows] == [group[0].text for group in groups]


@pytest.mark.parametrize("drafts", ["assistant_model", "prompt_lookup_num_tokens"])
def test_drafted_tokens_change_nothing(model, tokenizer, drafts):
    processor = ReachabilityLogitsProcessor(tokenizer, Regex(PATTERN), 20)
    options = {drafts: tiny_model(tokenizer, seed=1) if drafts == "assistant_model" else 4}
    _, (plain,) = generate(model, tokenizer, [processor], PROMPTS[1:])
    _, (drafted,) = generate(model, tokenizer, [processor], PROMPTS[1:], **options)
    _, (sampled,) = generate(model, tokenizer, [processor], PROMPTS[1:], do_sample=True, **options)
    assert text_of(drafted, 20, tokenizer) == text_of(plain, 20, tokenizer)
    assert re.fullmatch(PATTERN, text_of(sampled, 20, tokenizer))


@pytest.mark.parametrize("kept", [0, 1, 3, None])
def test_a_second_call_starts_afresh_even_on_the_first_ones_output(model, tokenizer, kept):
    processor = ReachabilityLogitsProcessor(tokenizer, Regex(PATTERN), 12)
    output, (first,) = generate(
        model, tokenizer, [processor], PROMPTS[:1], **({"max_new_tokens": kept} if kept else {})
    )
    prompt = output[:, : -len(first)] if kept == 0 else output
    _, (second,) = generate(model, tokenizer, [processor], prompt)
    _, (fresh,) = generate(model, tokenizer, [ReachabilityLogitsProcessor(tokenizer, Regex(PATTERN), 12)], prompt)
    assert second == fresh
    assert re.fullmatch(PATTERN, text_of(second, 12, tokenizer))


def test_a_loop_of_ones_own(model, tokenizer):
    processor = ReachabilityLogitsProcessor(tokenizer, Regex(PATTERN), 12)
    ids = torch.tensor([[50, 51]])
    for _ in range(2):
        start = ids.shape[1]
        for _ in range(12):
            ids = torch.cat([ids, processor(ids, model(ids).logits[:, -1]).argmax(-1, keepdim=True)], 1)
        assert re.fullmatch(PATTERN, text_of(ids[0, start:].tolist(), 12, tokenizer))
        processor.reset()


def test_another_processor_that_leaves_nothing_is_an_error(model, tokenizer):
    processor = ReachabilityLogitsProcessor(tokenizer, Choice(["x"]), 9)
    with pytest.raises(ConstraintError, match="another logits processor has removed all"):
        generate(model, tokenizer, [processor], PROMPTS, min_new_tokens=5, eos_token_id=[0, 2])
    with pytest.raises(ConstraintError, match="later logits processor"):
        generate(
            model,
            tokenizer,
            [processor, SuppressTokensLogitsProcessor([0, 2, *tokenizer.encode("x")])],
            PROMPTS,
            eos_token_id=2,
        )


def test_mistakes_are_named(model, tokenizer):
    with pytest.raises(BudgetError, match="row 1: budget 2"):
        ReachabilityLogitsProcessor(tokenizer, JsonSchema(PERSON), [30, 2])
    with pytest.raises(InputError, match="2 constraints do not match 3 budgets"):
        ReachabilityLogitsProcessor(tokenizer, [None, None], [5, 5, 5])
    with pytest.raises(InputError, match=r"row 0: \{\} is not a constraint"):
        ReachabilityLogitsProcessor(tokenizer, {}, 30)
    with pytest.raises(InputError, match="2 rows"):
        generate(model, tokenizer, [ReachabilityLogitsProcessor(tokenizer, None, [5, 5, 5])], PROMPTS)
