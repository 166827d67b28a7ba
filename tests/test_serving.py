"""The endpoint, through the official client and real sockets on loopback."""

import asyncio
import json
import random
import signal
import subprocess
import sys
import threading

import httpx
import numpy as np
import openai
import pytest
from episodes import (
    ALTERNATES,
    STRIPS_THINKING,
    assert_trained_once_as_sampled,
    assert_true_logprobs,
    call_text,
    saying,
    scripted,
    with_template,
)
from pydantic import BaseModel
from served import ADD, ASK, Client, forks, reciting, serving, tool_loop, until
from support import PERSON, TEMPLATE, tiny_model, validator

from rollout import BackendError, RolloutManager, Task, TrajectoryTrie, read_run
from rollout.agents.chat import ChatFormat
from rollout.cli import main
from rollout.serving import Server, ledger, routes
from trainer_hooks import policy_logprobs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", [TEMPLATE, STRIPS_THINKING], ids=["plain", "strips"])
def test_a_tool_loop_records_the_sampled_ids_however_they_are_split(tokenizer, template, stream):
    tokenizer = with_template(tokenizer, template)
    lines = [
        "the name</think>the answer" + call_text("add", '{"a": 1.50}'),
        "the age</think>" + call_text("add", '{"a": 1e2}') + "\n" + call_text("add", '{"a": 2}'),
        "the value</think>the answer is 日本",
    ]
    manager = scripted(tokenizer, saying(tokenizer, lambda prompt: lines[prompt.count("assistant\n") - 1]))
    with serving(manager, thinking={}) as (client, finished):
        response, messages = tool_loop(client, stream)
        fetched = client.episode(response.id)
        assert (fetched["reward"], finished) == (None, [])
        client.reward(response.id, 1.5)
        assert client.episode(response.id)["reward"] == 1.5
    assert [call.function.arguments for call in messages[1].tool_calls] == ['{"a": 1.50}']
    assert (messages[-1].content, messages[-1].reasoning_content) == ("the answer is 日本", "the value")
    (result,), log = finished, manager.backend.log
    assert len(log) == 3
    assert all(s.token_ids[:-1] != tokenizer.encode(line) for (_, s), line in zip(log, lines, strict=True))
    assert_trained_once_as_sampled(result.group, log)
    assert [len(t.turns) for t in result.group] == ([3] if template == TEMPLATE else [1, 1, 1])
    assert {(t.sample, t.reward, t.info["unmatched"]) for t in result.group} == {(0, 1.5, 0)}
    assert [t["token_ids"] for t in fetched["trajectories"]] == [t.token_ids.tolist() for t in result.group]
    assert len(result.group[-1].info["messages"]) == len(messages)


def test_logprobs_are_true_streamed_or_not_and_a_trainer_replays_them(manager, model, tokenizer):
    with serving(manager, thinking={"opening": "<t>", "separator": "\n\n", "reserve": 9}) as (client, finished):
        options = {"n": 3, "seed": 1, "max_tokens": 40, "logprobs": True, "temperature": 0.7, "tools": [ADD]}
        whole = client.say(**options)
        pieces = list(client.say(**options, stream=True, stream_options={"include_usage": True}))
        later = [*ASK, whole.choices[2].message, *ASK]
        client.reward(client.say(later, max_tokens=30, top_p=0.9).id, 1)
    assert pieces[-1].usage == whole.usage
    for choice in whole.choices:
        own = [c for piece in pieces for c in piece.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert "".join(getattr(c.delta, "reasoning_content", "") for c in own) == choice.message.reasoning_content
        streamed = [entry for c in own if c.logprobs for entry in c.logprobs.content]
        assert [e.bytes for e in streamed] == [e.bytes for e in choice.logprobs.content]
        np.testing.assert_allclose(
            [e.logprob for e in streamed], [e.logprob for e in choice.logprobs.content], atol=1e-4
        )
        assert own[-1].finish_reason == choice.finish_reason
    group = forks(finished)
    assert sorted({t.sample for t in group}) == list(range(6))
    first = next(t for t in group if t.sample == 0)
    np.testing.assert_allclose(
        first.logprobs[first.prompt_length : -1], [e.logprob for e in whole.choices[0].logprobs.content], atol=1e-6
    )
    for t, replayed in zip(group, policy_logprobs(model, tokenizer, group), strict=True):
        assert_true_logprobs(model, tokenizer, t)
        np.testing.assert_allclose(replayed.detach(), t.logprobs, atol=2e-4)


def test_formats_and_tool_choices_hold_within_max_tokens(manager):
    class Verdict(BaseModel):
        yes: bool

    person = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    other = {"type": "function", "function": {"name": "other"}}
    with serving(manager) as (client, _):
        assert [model.id for model in client.models.list()] == ["policy"]
        cut = client.say(response_format=person, max_tokens=20, n=4)
        assert cut.usage.completion_tokens <= 80
        assert all(validator(PERSON).is_valid(json.loads(choice.message.content)) for choice in cut.choices)
        assert all(choice.finish_reason == "length" and choice.closed_by_budget for choice in cut.choices)
        assert (
            client.chat.completions.parse(model="policy", messages=ASK, response_format=Verdict)
            .choices[0]
            .message.parsed
        )
        assert (
            json.loads(client.say(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content)
            == {}
        )

        def called(**options):
            choices = client.say(tools=[ADD, other], n=16, max_tokens=150, seed=0, temperature=9, **options).choices
            return {tuple(call.function.name for call in choice.message.tool_calls or ()) for choice in choices}

        assert called(tool_choice=other) == {("other",)}
        assert called(tool_choice="required", parallel_tool_calls=False) == {("add",), ("other",)}
        assert max(map(len, called(tool_choice="required"))) > 1
        assert called(tool_choice="none") == {()}
        assert called(response_format=person, parallel_tool_calls=False) == {(), ("add",), ("other",)}
        assert len({choice.message.content for choice in client.say(temperature=0, n=3, max_tokens=9).choices}) == 1


def test_a_client_that_rewrites_history_forks_and_nothing_is_trained_twice(tokenizer):
    manager, rng = (
        scripted(tokenizer, lambda request, cursor, tokens, rng: rng.choice(cursor.mask.ids)),
        random.Random(0),
    )
    with serving(manager) as (client, finished):
        for episode in range(12):
            messages, named = list(ASK), {"extra_headers": {"X-Episode-Id": f"e/{episode}", "X-Task-Id": "task"}}
            for turn in range(6):
                response = client.say(messages, n=rng.choice([1, 1, 2]), max_tokens=6, seed=episode, **named)
                messages += [{"role": "assistant", "content": rng.choice(response.choices).message.content}, *ASK]
                at = rng.randrange(len(messages))
                edited = [
                    *messages[:at],
                    {**messages[at], "content": messages[at]["content"] + "!"},
                    *messages[at + 1 :],
                ]
                messages = rng.choice([messages, messages, messages, edited, messages[: at + 1], messages[at:]])
                if turn == 2:
                    manager.update_weights(), manager.update_weights()
            client.reward(f"e/{episode}", episode)
    assert_trained_once_as_sampled(forks(finished), manager.backend.log)
    assert [{(t.task_id, t.sample, t.reward) for t in r.group} for r in finished[:12]] == [
        {("task", n, n)} for n in range(12)
    ]
    assert {t.reward for t in forks(finished[12:])} == {None}  # the branches that were given up
    assert max(len(t.turns) for t in forks(finished)) >= 3
    assert any(t.info["unmatched"] for t in forks(finished))


def test_clients_with_equal_chats_each_get_their_own_episode_and_reward(tokenizer):
    manager = scripted(tokenizer, saying(tokenizer, lambda prompt: "yes"))
    with serving(manager) as (client, finished):
        firsts = [client.say() for _ in range(4)]
        for who in (3, 2):  # the server cannot tell that it was these two who went on
            last = client.say([*ASK, firsts[who].choices[0].message, {"role": "user", "content": str(who)}])
            client.reward(last.id, who)
        client.reward(firsts[0].id, 0), client.reward(firsts[1].id, 1)
        client.reward(firsts[0].id, 0)
        with pytest.raises(openai.ConflictError, match="with the reward 0"):
            client.reward(firsts[0].id, 5)
    assert [(t.reward, len(t.turns)) for t in forks(finished)] == [(3, 2), (2, 2), (0, 1), (1, 1)]
    assert_trained_once_as_sampled(forks(finished), manager.backend.log)


def test_a_rewritten_chat_never_takes_over_another_clients_equal_turn(tokenizer):
    manager = scripted(tokenizer, saying(tokenizer, lambda prompt: "yes"))
    with serving(manager) as (client, finished):
        mine, theirs = client.say(), client.say()
        chat = [*ASK, mine.choices[0].message, *ASK]
        client.say(chat)
        client.reward(client.say([*chat, {"role": "assistant", "content": "edited"}, *ASK]).id, 1)
        client.reward(theirs.id, 0)
    assert [(r.group[0].reward, sum(len(t.turns) for t in r.group)) for r in finished] == [(1, 2), (0, 1), (None, 1)]


def test_equal_answers_after_other_reasoning_are_told_apart_or_refused(tokenizer):
    lines = iter(["A</think>yes", "B</think>yes", "B2</think>end"])
    with serving(scripted(tokenizer, saying(tokenizer, lambda _: next(lines))), thinking={}) as (client, finished):
        _, second = client.say(), client.say()
        with pytest.raises(openai.BadRequestError, match="X-Episode-Id"):
            client.say([*ASK, {"role": "assistant", "content": "yes"}, *ASK])
        client.reward(client.say([*ASK, second.choices[0].message, *ASK]).id, 1)
    assert [(t.reward, t.info["messages"][1]["reasoning_content"]) for t in forks(finished)] == [(1, "B"), (None, "A")]


def test_episodes_without_a_reward_are_delivered_too(tokenizer, monkeypatch):
    manager = scripted(tokenizer, saying(tokenizer, lambda prompt: "yes"))
    monkeypatch.setattr(ledger, "MAX_FINISHED_TOKENS", 1500)
    with serving(manager, max_open=1) as (client, finished):
        ids = [client.say().id for _ in range(3)]
        until(lambda: len(finished) == 2)
        with pytest.raises(openai.NotFoundError):
            client.episode(ids[0])
        with pytest.raises(openai.ConflictError, match="'idle'"):
            client.reward(ids[1], 1)
    assert [t.info["ended_by"] for t in forks(finished)] == ["idle", "idle", "shutdown"]
    with Server(manager, idle_seconds=0.05) as server:
        Client(base_url=f"{server.url}/episodes/mine/v1", api_key="none").say()
        until(lambda: list(manager.recorded()))
    assert next(manager.recorded()).group[0].info["episode"] == "mine"


def test_what_cannot_be_served_is_refused_in_openais_shape(manager):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    refused = [
        ({"stop": ["\n"]}, "stop is not supported"),
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"top_logprobs": 2}, "top_logprobs is not supported"),
        ({"extra_body": {"min_p": 0.1}}, "min_p is not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"messages": image}, "messages.0.content.0"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "characters exceeds"),
        ({"n": 129}, "n: "),
        ({"top_p": 0}, "top_p must be"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "differ"),
        ({"max_tokens": 5000}, "context window of 1024"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [ADD], "tool_choice": "required", "max_tokens": 5}, "budget 5 is below the"),
        ({"tools": [ADD, ADD]}, "same name"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nope"}}}}, "nope"),
    ]
    with serving(manager) as (client, finished):
        for options, cause in refused:
            with pytest.raises(openai.BadRequestError, match=cause) as caught:
                client.say(**options)
            assert caught.value.body.keys() == {"message", "type", "param", "code"}
        with pytest.raises(openai.NotFoundError, match="the model here is 'policy'"):
            client.chat.completions.create(model="other", messages=ASK)
        url = f"{client.base_url}chat/completions"
        sent = [b"{", b"[]", b"[" * 9999, b'{"model": "\\ud800"}', b" " * (routes.MAX_REQUEST_BYTES + 1)]
        answers = [*(httpx.post(url, content=body) for body in sent), httpx.get(url), httpx.get(url + "/x")]
        answers += [httpx.post(url, headers={name: "example.test"}) for name in ("Host", "Origin")]
        assert [answer.status_code for answer in answers] == [400, 400, 400, 400, 413, 405, 404, 403, 403]
        assert all(answer.json()["error"]["message"] for answer in answers)
        assert finished == []
        assert client.say(stop=None, frequency_penalty=0.0, logit_bias={}, max_tokens=2).choices


def test_what_asks_for_nothing_is_accepted_and_changes_nothing(manager):
    idle = {"top_k": 0, "repetition_penalty": 1.0, "service_tier": "auto", "stop": "", "modalities": ["text"]}
    idle |= {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "safety_identifier": "b"}
    said, extras = {"role": "assistant", "content": "a"}, {"refusal": "", "provider_specific_fields": {"refusal": None}}
    with serving(manager) as (client, _):
        plain = client.say([*ASK, said, *ASK], seed=0, max_tokens=9)
        assert client.say([*ASK, said | extras, *ASK], seed=0, max_tokens=9, extra_body=idle).choices == plain.choices


def test_text_parts_give_the_prompt_that_the_manager_gives_them(manager):
    chat = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("yes", "no")]}]
    with serving(manager) as (client, finished):
        client.say(chat, max_tokens=1)
    ((direct,),) = manager.generate([Task(chat, budget=1)])
    assert forks(finished)[0].token_ids[:-1].tolist() == direct.token_ids[:-1].tolist()


def test_with_usage_asked_for_every_chunk_has_the_field(manager):
    with serving(manager) as (client, _):
        *pieces, last = client.say(max_tokens=3, stream=True, stream_options={"include_usage": True})
    assert {piece.to_dict()["usage"] for piece in pieces} == {None}
    assert last.usage.completion_tokens == 3


def test_a_model_that_has_diverged_is_not_the_clients_fault(tokenizer):
    manager = RolloutManager.from_pretrained(tiny_model(tokenizer), tokenizer=tokenizer)
    manager.backend.model.model.norm.weight.data.fill_(np.nan)
    with serving(manager) as (client, _), pytest.raises(openai.InternalServerError, match="NaN"):
        client.say()


def test_huge_arguments_are_refused_without_being_encoded(manager, monkeypatch):
    call = {"id": "a", "function": {"name": "write", "arguments": json.dumps({"text": "word " * 10**6})}}
    with serving(manager) as (client, _):
        monkeypatch.setattr(ChatFormat, "encode", None)
        with pytest.raises(openai.BadRequestError, match="characters exceeds"):
            client.say([*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}])


def test_a_template_with_mistrals_rules_runs_a_tool_loop(tokenizer):
    tokenizer, call = with_template(tokenizer, ALTERNATES), call_text("add", '{"a": 1}')
    manager = reciting(tokenizer, call, call, "done")
    with serving(manager) as (client, finished):
        client.reward(tool_loop(client)[0].id, 1)
    (result,) = finished
    assert_trained_once_as_sampled(result.group, manager.backend.log)
    assert {(t.reward, t.info["unmatched"]) for t in result.group} == {(1, 0)}
    assert tokenizer.decode(result.group[-1].token_ids).count("[RESULT]result") == 2


def test_a_key_guards_every_route(manager):
    with serving(manager, api_key="sesame") as (client, _):
        name, stranger = client.say(max_tokens=2).id, client.with_options(api_key="other")
        for call in (
            stranger.say,
            stranger.models.list,
            lambda: stranger.episode(name),
            lambda: stranger.reward(name, 1),
        ):
            with pytest.raises(openai.AuthenticationError):
                call()


def test_a_full_queue_a_failing_backend_and_a_full_trie_are_reported(tokenizer):
    entered, release = threading.Event(), threading.Event()

    def lines(prompt):
        entered.set()
        if release.wait(30) and "fail" in prompt:
            raise BackendError("it is down")
        return "yes"

    manager = scripted(tokenizer, saying(tokenizer, lines), trie=TrajectoryTrie(max_tokens=60))
    with serving(manager, max_queue=2) as (client, finished):
        stream = client.say([{"role": "user", "content": "fail"}], n=2, stream=True)
        entered.wait(30)
        with pytest.raises(openai.RateLimitError, match="limit of 2"):
            client.say()
        release.set()
        with pytest.raises(openai.APIError, match="it is down"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="max_tokens=60"):
            client.say(ASK * 9)
        client.say(n=2)
    assert len(finished) == 2


def test_64_clients_of_which_some_disconnect_lose_no_episode_and_leak_no_pin(model, tokenizer):
    manager, dropped = RolloutManager.from_pretrained(model, tokenizer=tokenizer), []
    endless = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "string", "minLength": 900, "pattern": "^[xz]*$"}},
    }

    async def harness(client, who):
        messages, said, named = list(ASK), [], {"X-Episode-Id": str(who), "X-Task-Id": str(who)}
        options = {"model": "policy", "extra_headers": named, "messages": messages}
        for turn in range(3):
            if who % 4 == 0 and turn == who // 4 % 3:
                options |= {"max_tokens": 920, "response_format": endless, "seed": who}
                if who % 8:
                    await (await client.chat.completions.create(**options, stream=True)).close()
                else:
                    with pytest.raises(openai.APITimeoutError):
                        await client.chat.completions.create(**options, timeout=0.05)
                dropped.append(who)
                return said
            message = (await client.chat.completions.create(**options, max_tokens=8)).choices[0].message
            messages += [message, *ASK]
            said.append(message.content)
        if who % 2:
            await client.post(f"/episodes/{who}/reward", body={"reward": who}, cast_to=object)
        return said

    async def crowd(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            return await asyncio.gather(*(harness(client, who) for who in range(64)))

    with serving(manager) as (client, finished):
        heard = asyncio.run(crowd(client.base_url))
        assert len(finished) == 32
        assert manager.trie.stats().pinned == sum(map(bool, heard)) - 32
    assert len(dropped) == 16
    recorded = {int(t.task_id): t for t in forks(finished)}
    assert len(recorded) == len(forks(finished)) == sum(map(bool, heard))
    for who, t in recorded.items():
        assert [manager.vocabulary.text(t.token_ids[turn.start : turn.stop]) for turn in t.turns] == heard[who]
        assert t.reward == (who if who % 2 else None)


def test_the_command_refuses_mistakes_before_it_loads_a_model(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("ROLLOUT_API_KEY", raising=False)
    (tmp_path / "config.yaml").write_text("temperature: 0.5")
    (tmp_path / "key").write_text("\n")
    for arguments, cause in [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--api-key-file", str(tmp_path / "key")], "key is empty"),
        (["--port", "70000"], "a port is"),
        ([str(tmp_path / "config.yaml")], "sets temperature"),
    ]:
        assert main(["serve", *arguments, "--model", "absent", "--output", str(tmp_path / "run")]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_saves_a_run_that_it_can_add_to_and_export_reads(model_folder, tmp_path):
    run, fetched = tmp_path / "run", []
    (tmp_path / "key").write_text("sesame\n")
    flags = ["--model", model_folder, "--model-name", "policy", "--port", "0", "--api-key-file", tmp_path / "key"]
    for stop in (signal.SIGTERM, signal.SIGINT):
        command = [sys.executable, "-c", "import sys, rollout.cli as cli; sys.exit(cli.main())", "serve", *flags]
        with subprocess.Popen([*command, "--output", run], stdout=subprocess.PIPE, text=True) as process:
            try:
                client = Client(base_url=process.stdout.readline().split()[-1], api_key="sesame")
                first = client.say(tools=[ADD], tool_choice=ADD, max_tokens=70).choices[0].message
                result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
                last = client.say([*ASK, first, result], tools=[ADD], max_tokens=5)
                fetched += client.episode(last.id)["trajectories"]
                if stop == signal.SIGTERM:
                    client.reward(last.id, 1)
            finally:
                process.send_signal(stop)
        assert process.returncode == 0
    assert [(t.sample, t.reward, len(t.turns)) for t in read_run(run)] == [(0, 1, 2), (1, None, 2)]
    assert main(["export", str(run), "--format", "rl", "--output", str(tmp_path / "rl.jsonl")]) == 0
    rows = map(json.loads, (tmp_path / "rl.jsonl").read_text().splitlines())
    assert [row["token_ids"] for row in rows] == [t["token_ids"] for t in fetched]
    assert not any(b"sesame" in path.read_bytes() for path in run.iterdir())


def test_each_branch_gets_its_own_reward_and_a_failed_delivery_is_tried_again(tokenizer):
    lines, down, finished = iter(["first", "good", "bad"]), [OSError("down")], []

    def deliver(result):
        if down:
            raise down.pop()
        finished.append(result)

    with Server(scripted(tokenizer, saying(tokenizer, lambda _: next(lines))), on_episode=deliver) as server:
        client = Client(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        chat = [*ASK, client.say(extra_body={"top_k": -1}, stop="").choices[0].message, *ASK]
        good, bad = client.say(chat), client.say(chat)
        with pytest.raises(openai.InternalServerError):
            client.reward(good.id, 1)
        client.reward(good.id, 1), client.reward(bad.id, 0)
        with pytest.raises(openai.BadRequestError, match="top_k"):
            client.say(extra_body={"top_k": 2**63})
        assert client.models.retrieve("policy").id == "policy"
    assert [(t.text, t.reward, t.info["turn_messages"]) for t in forks(finished)] == [
        ("good", 1, [1, 3]),
        ("bad", 0, [3]),
    ]
