import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PERSON, closed, random_walk
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollout import BudgetError, Choice, ConstraintError, FreeText, JsonSchema, ModelError, Regex, ToolCalls, Vocabulary
from rollout.constraints import stack_masks
from rollout.constraints.engine import index, machine


def ids_of(text, tokenizer):
    return [*Vocabulary.from_tokenizer(tokenizer).usual_split(text.encode()), tokenizer.eos_token_id]


def test_a_small_budget_is_refused_with_the_numbers(smol):
    automaton = JsonSchema(PERSON).compile(smol)
    assert automaton.min_tokens == len(smol.encode('{"name": "", "age": 0}')) + 1
    with pytest.raises(BudgetError, match=f"budget 3 is below the {automaton.min_tokens} tokens"):
        automaton.start(3)


@pytest.mark.parametrize("budget", [1.5, "64", None, True, 10**12])
def test_a_budget_is_a_whole_number(tokenizer, budget):
    with pytest.raises(BudgetError, match="whole number"):
        FreeText().compile(tokenizer).start(budget)


def test_a_refused_token_leaves_the_cursor_where_it_was(smol):
    automaton, (one, end) = Regex("[0-9]+").compile(smol), ids_of("1", smol)
    automaton.replay([one, one, one, end], 9)  # so that the transitions are cached
    cursor = automaton.replay([one], 2)
    for token, reason in [(one, "no valid ending fits"), (1000, "forbids"), (-1, "forbids"), (10**9, "forbids")]:
        with pytest.raises(ConstraintError, match=reason):
            cursor.advance(token)
    cursor.advance(np.int64(end))
    assert cursor.done
    assert not cursor.allowed().any()
    with pytest.raises(ConstraintError, match="has ended"):
        cursor.advance(end)


def test_allowed_is_the_callers_own_array(smol):
    cursor = FreeText().compile(smol).start(5)
    cursor.allowed()[:] = False
    assert cursor.allowed().dtype == bool
    assert cursor.allowed().sum() == cursor.mask.count > 48_000
    assert np.array_equal(np.unpackbits(stack_masks([cursor]).view(np.uint8), bitorder="little"), cursor.allowed())


def test_fixed_text_is_forced_in_its_usual_split(real_tokenizer):
    value = '{"function_name": "calculate_triangle_area", "verbose": true}'
    schema = closed(function_name={"const": "calculate_triangle_area"}, verbose={"const": True})
    cursor = JsonSchema(schema).compile(real_tokenizer).start(100)
    for token in ids_of(value, real_tokenizer):
        assert cursor.mask.forced == token
        cursor.advance(token)


def test_tokens_may_run_past_the_end_of_fixed_text(smol):
    automaton = Regex("inter[a-z]*").compile(smol)
    for word in ("inter", "international", "interesting", "interrupt", "interim"):
        assert automaton.replay(ids_of(word, smol), 10).done


def test_a_choice_offers_each_word_in_its_usual_split(smol):
    words = ["positive", "possible", "negative"]
    for constraint in (Choice(words), Regex("|".join(words[:2]) + "|negative")):
        assert set(constraint.compile(smol).start(9).mask.ids) == {smol.encode(word)[0] for word in words}


def test_a_character_is_started_only_if_it_can_be_finished(real_tokenizer):
    *pieces, end = ids_of("𓀀", real_tokenizer)
    automaton = FreeText().compile(real_tokenizer)
    assert len(pieces) > 2
    assert automaton.vocabulary.text([*pieces, end]) == "𓀀"
    assert automaton.replay([*pieces, end], len(pieces) + 1).done
    assert end not in automaton.replay(pieces[:1], 9).mask
    assert pieces[0] not in automaton.start(2).mask


def test_bytes_that_the_vocabulary_lacks_are_dead_ends(smol):
    missing = next(chr(b) for b in range(128) if bytes([b]) not in Vocabulary.from_tokenizer(smol).tokens)
    assert Choice(["a" + missing, "b"]).compile(smol).start(9).mask.forced == smol.encode("b")[0]
    with pytest.raises(ConstraintError, match="no output"):
        Choice([missing]).compile(smol)


def test_token_bytes_agree_with_the_tokenizers_decoder(real_tokenizer):
    vocabulary, lead = Vocabulary.from_tokenizer(real_tokenizer), real_tokenizer.encode("a", add_special_tokens=False)
    whole = [i for i, data in enumerate(vocabulary.tokens) if data and "\ufffd" not in data.decode(errors="replace")]
    assert len(whole) > 0.98 * vocabulary.size
    decoded = real_tokenizer.backend_tokenizer.decode_batch([[*lead, i] for i in whole])
    assert decoded == ["a" + vocabulary.tokens[i].decode() for i in whole]


def test_end_tokens_come_from_the_tokenizer_the_template_and_the_model(tokenizer, model):
    end, turn, done = tokenizer.convert_tokens_to_ids(["<|end|>", "<|turn|>", "<|done|>"])
    assert Vocabulary.from_tokenizer(tokenizer).end_token_ids == (end, done)
    other = copy.deepcopy(model)
    other.generation_config.eos_token_id = [turn, 50256]
    allowed = FreeText().compile(Vocabulary.for_model(tokenizer, other)).start(9).allowed()
    assert len(allowed) == model.config.vocab_size
    assert not allowed[len(tokenizer) :].any()
    assert [i for i in tokenizer.added_tokens_decoder if allowed[i]] == [end, turn, done]


def test_a_changed_tokenizer_is_read_again(tokenizer):
    changed = copy.deepcopy(tokenizer)
    changed("a", truncation=True, max_length=1)
    before = Choice(["<tool>"]).compile(changed)
    changed.add_tokens(["<tool>"])
    assert Choice(["<tool>"]).compile(changed).min_tokens == 2 < before.min_tokens


def test_a_wordpiece_tokenizer_is_refused():
    from tokenizers import Tokenizer, models

    wordpiece = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}, unk_token="[UNK]"))
    with pytest.raises(ModelError, match="byte-level and SentencePiece"):
        FreeText().compile(PreTrainedTokenizerFast(tokenizer_object=wordpiece, eos_token="[UNK]"))


def test_gpt2_has_no_chat_template():
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert Regex(" [0-9]{4}").compile(gpt2).min_tokens == 2


ITEM = closed(first_name={"type": "string"}, family_name={"type": "string"}, city={"type": "string"})
OPTIONAL = {**closed(a={"type": "boolean"}, unit={"type": "string"}), "required": ["a"]}
LONG_OPTIONAL = {**closed(a={"type": "boolean"}, note={"const": "word " * 60}), "required": ["a"]}


@pytest.mark.parametrize(
    ("constraint", "text", "spare", "reason"),
    [
        (JsonSchema({"type": "string"}), '"130"', 0, "budget"),
        (JsonSchema({"type": "string"}), '"1300 Mbps"', 2, "stop"),
        (JsonSchema({"type": "integer"}), "130", 0, "budget"),
        (JsonSchema({"type": "integer"}), "130", 1, "stop"),
        (FreeText(), "Once upon a", 0, "budget"),
        (FreeText(), "The end.", 1, "stop"),
        (FreeText(), "𓀀𓀀", 1, "budget"),
        (JsonSchema({"type": "array", "items": {"type": "integer"}}), "[1, 2]", 2, "budget"),
        (
            JsonSchema({"type": "array", "items": ITEM}),
            '[{"first_name": "", "family_name": "", "city": ""}]',
            10,
            "budget",
        ),
        (
            JsonSchema({"type": "array", "items": ITEM}),
            '[{"first_name": "", "family_name": "", "city": ""}]',
            25,
            "stop",
        ),
        (JsonSchema({"type": "array", "items": ITEM}), "[]", 10, "budget"),
        (JsonSchema({**closed(a=ITEM), "required": []}), "{}", 10, "budget"),
        (JsonSchema({"type": "array", "items": ITEM}), "[]", 30, "stop"),
        (ToolCalls([{"name": "f", "parameters": ITEM}], choice="auto"), "<tool_call", 10, "budget"),
        (ToolCalls([{"name": "f", "parameters": ITEM}], choice="auto"), "Hello.", 60, "stop"),
        (JsonSchema(OPTIONAL), '{"a": true}', 2, "budget"),
        (JsonSchema(LONG_OPTIONAL), '{"a": true}', 20, "stop"),
        (Choice(["yes", "no", "well " * 30]), "yes", 5, "stop"),
        (Choice(["yes", "no"]), "yes", 0, "stop"),
        (Regex("[0-9]{3}"), "130", 0, "stop"),
    ],
)
def test_finish_reason(smol, constraint, text, spare, reason):
    ids = ids_of(text, smol)
    automaton = constraint.compile(smol)
    assert automaton.replay(ids[:-1], len(ids) + spare).finish_reason is None
    assert automaton.replay(ids, len(ids) + spare).finish_reason == reason


def test_threads_share_an_automaton_that_keeps_forgetting_its_states(tokenizer, monkeypatch):
    schema = {"type": "object", "description": "for threads"}
    expected = [random_walk(JsonSchema(schema).compile(tokenizer), 60, random.Random(seed)) for seed in range(16)]
    monkeypatch.setattr(machine, "MAX_CACHE_KB", 100)
    automaton = JsonSchema(schema | {"title": "again"}).compile(tokenizer)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: random_walk(automaton, 60, random.Random(seed)), range(16))) == expected
    assert len(automaton._machine._states) < 100


def test_cached_automata_share_one_limit_on_their_growth(tokenizer, monkeypatch):
    constraint = JsonSchema({"type": "object", "description": "for the shared limit"})
    automaton = constraint.compile(tokenizer)
    monkeypatch.setattr(machine, "MAX_SHARED_CACHE_KB", 10)
    assert automaton.replay(random_walk(automaton, 30, random.Random(0)), 30).done
    assert constraint.compile(tokenizer) is not automaton


def test_the_cache_of_automata_is_bounded(tokenizer):
    first = weakref.ref(JsonSchema({"const": "first"}).compile(tokenizer))
    for number in range(index.MAX_CACHED_AUTOMATA):
        JsonSchema({"const": number}).compile(tokenizer)
    gc.collect()
    assert first() is None
