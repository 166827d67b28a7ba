"""What SFT and preference exports make of served episodes."""

import json

import pytest
from episodes import call_text
from served import ADD, ASK, Client, reciting, reply, serving
from test_exports import load

from rollout import Server
from rollout.exports import Export
from rollout.grouping import by_task
from rollout.runs import RunWriter


def contents(messages):
    return [message["content"] for message in messages]


def test_a_tasks_episodes_are_one_group_in_the_live_trie_across_servers(tokenizer):
    manager = reciting(tokenizer, "fair", "bad", "good", "poor")
    for values in ([0.5, 0], [1, 0.25]):
        with Server(manager) as server:
            client = Client(base_url=f"{server.url}/v1", api_key="none")
            for value in values:
                client.reward(client.say().id, value)
    (result,) = by_task(manager.recorded())
    assert [t.sample for t in result.group] == [0, 1, 2, 3]
    (best,), (pair,) = Export(manager, "sft").dataset(), Export(manager, "preference").dataset()
    assert contents(best["completion"] + pair["chosen"] + pair["rejected"]) == ["good", "good", "bad"]


def test_a_rewarded_run_leaves_out_its_episodes_without_a_reward(tokenizer, tmp_path):
    with serving(reciting(tokenizer, "abandoned", "first", "draft", "kept")) as (client, finished):
        client.say([{"role": "user", "content": "another task"}])
        chat = reply(client.say())
        client.say(chat), client.reward(client.say(chat).id, 1)
    with RunWriter(tmp_path / "run", {"command": "serve"}) as writer:
        for result in finished:
            writer.add(result)
    for source in (finished, tmp_path / "run"):
        export = Export(source, "sft", tokenizer=tokenizer)
        assert [contents(row["completion"]) for row in export.dataset()] == [["first"], ["kept"]]
        assert export.left_out == {"without a reward": 2}


@pytest.mark.parametrize("text_only", [False, True])
def test_what_a_harness_wrote_is_never_exported_as_the_models(tokenizer, text_only):
    with serving(reciting(tokenizer, "one", "two")) as (client, finished):
        client = client.with_options(default_headers={"X-Episode-Id": "mine"})
        first = client.say()
        first.choices[0].message.reasoning_content = "HARNESS"  # which this template does not show
        client.reward(client.say([*reply(first), {"role": "assistant", "content": "HARNESS"}, *ASK]).id, 1)
    assert [len(t.turns) for t in finished[0].group] == [2]
    rows = list(Export(finished, "sft", text_only=text_only, tokenizer=tokenizer).dataset())
    assert [row["completion"] for row in rows] == [[{"role": "assistant", "content": text}] for text in ("one", "two")]
    assert "HARNESS" in contents(rows[1]["prompt"])
    if not text_only:
        trained = [[token for token in row["labels"] if token >= 0] for row in rows]
        assert [tokenizer.decode(ids) for ids in trained] == ["one<|done|>", "two<|done|>"]


def test_a_turn_keeps_the_reasoning_that_its_client_dropped(tokenizer):
    with serving(reciting(tokenizer, "a</think>one", "b</think>two"), thinking={}) as (client, finished):
        client.reward(client.say(reply(client.say(), echo=False)).id, 1)
    rows = Export(finished, "sft", text_only=True).dataset()
    assert [message["reasoning_content"] for row in rows for message in row["completion"]] == ["a", "b"]


@pytest.mark.parametrize("name", ["sft.jsonl", "sft.parquet", "sft"])
def test_the_numbers_in_a_calls_arguments_survive(tokenizer, tmp_path, name):
    numbers = [2**64, 2**63 + 1, -(2**63) - 1, 2**53 + 1, 0.1, 7]
    if name != "sft.jsonl":  # whose loader rounds fractions, even in text
        numbers[:0] = [0.12345678901234567, 1e-15]
    with serving(reciting(tokenizer, *(call_text("add", json.dumps({"a": n})) for n in numbers))) as (client, finished):
        for _ in numbers:
            client.say(tools=[ADD])
    Export(finished, "sft", text_only=True).save(tmp_path / name)
    found = [row["completion"][0]["tool_calls"][0]["function"]["arguments"] for row in load(tmp_path / name, tmp_path)]
    assert [(json.loads(each) if isinstance(each, str) else each)["a"] for each in found] == numbers
    assert found[-1] == {"a": 7}
