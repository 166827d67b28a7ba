"""A reward reaches the tokens of the client that earned it, and a finished episode is never lost."""

from dataclasses import replace

import openai
import pytest
from episodes import assert_trained_once_as_sampled
from served import ADD, Client, forks, reciting, reply, serving, until

from rollout import BackendError, InputError, RolloutError, Server, read_run
from rollout.runs import RunWriter


def earned(tokenizer, results):
    """Each episode's reward, and the text of its sampled tokens."""
    return [
        (r.group[0].reward, [tokenizer.decode(t.token_ids[s.start : s.stop - 1]) for t in r.group for s in t.turns])
        for r in results
    ]


def named(name, task="task"):
    return {"extra_headers": {"X-Episode-Id": name, "X-Task-Id": task}}


@pytest.mark.parametrize("mark", ["reasoning", "metadata", "task", "name"])
def test_equal_answers_after_other_reasoning_keep_their_own_rewards(tokenizer, mark):
    def options(who):
        headers = {"extra_headers": {"X-Task-Id": who}}
        return {"reasoning": {}, "metadata": {"metadata": {"who": who}}, "task": headers, "name": named(who)}[mark]

    manager = reciting(tokenizer, "a</think>yes", "b</think>yes", "b2</think>end", "a2</think>end")
    with serving(manager, thinking={}) as (client, finished):
        firsts = {who: client.say(**options(who)) for who in "ab"}
        lasts = [client.say(reply(firsts[who], echo=mark == "reasoning"), **options(who)) for who in "ba"]
        client.reward(lasts[1].id, 0), client.reward(lasts[0].id, 1)
    assert earned(tokenizer, finished) == [
        (0, ["a</think>yes", "a2</think>end"]),
        (1, ["b</think>yes", "b2</think>end"]),
    ]
    assert_trained_once_as_sampled(forks(finished), manager.backend.log)


@pytest.mark.parametrize("other", [{"tools": [ADD]}, {"metadata": {"env": "b"}}], ids=["tools", "metadata"])
def test_a_request_that_fits_unlike_episodes_is_refused_even_as_a_reworded_retry(tokenizer, other):
    with serving(reciting(tokenizer, "yes", "draft", "yes")) as (client, finished):
        mine = client.say()
        client.say(reply(mine))
        theirs = client.say(**other)
        for text in ("more", "in other words"):
            with pytest.raises(openai.BadRequestError, match="fits several open episodes"):
                client.say(reply(mine, text))
        client.reward(theirs.id, 0)
    assert earned(tokenizer, finished) == [(0, ["yes"]), (None, ["yes", "draft"])]


@pytest.mark.parametrize("order", [1, -1])
def test_a_retry_leaves_a_twin_its_turn_and_the_draft_without_a_reward(tokenizer, order):
    manager = reciting(tokenizer, "yes", "yes", "draft", "kept")
    with serving(manager) as (client, finished):
        mine, theirs = client.say(), client.say()
        _, kept = client.say(reply(mine)), client.say(reply(mine))
        for response, value in [(theirs, 0), (kept, 1)][::order]:
            client.reward(response.id, value)
    assert earned(tokenizer, finished) == [*[(0, ["yes"]), (1, ["yes", "kept"])][::order], (None, ["draft"])]
    assert len({(t.task_id, t.sample) for t in forks(finished)}) == 3
    assert_trained_once_as_sampled(forks(finished), manager.backend.log)


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_discarded_draft_gets_no_reward(tokenizer, name):
    options = named(name) if name else {}
    with serving(reciting(tokenizer, "false start", "first", "draft", "kept")) as (client, finished):
        _, first = client.say(**options), client.say(**options)
        _, kept = client.say(reply(first), **options), client.say(reply(first), **options)
        client.reward(name or kept.id, 1)
    rewarded, *others = earned(tokenizer, finished)
    assert (rewarded, sorted(others)) == ((1, ["first", "kept"]), [(None, ["draft"]), (None, ["false start"])])


def test_a_given_history_does_not_take_an_open_turn(tokenizer):
    with serving(reciting(tokenizer, "yes", "early", "mine", "late")) as (client, finished):
        first = client.say()
        early = client.say(reply(first, "other"), extra_headers={"X-Task-Id": "other"})
        mine, late = client.say(reply(first)), client.say(reply(first, "other"))
        for value, response in enumerate([early, late, mine]):
            client.reward(response.id, value)
    assert earned(tokenizer, finished) == [(0, ["early"]), (1, ["late"]), (2, ["yes", "mine"])]


def test_a_name_is_of_one_task_until_its_reward(tokenizer):
    with serving(reciting(tokenizer, "one", "two")) as (client, finished):
        client.say(**named("0", "a"))
        with pytest.raises(openai.BadRequestError, match="is of the task 'a'"):
            client.say(**named("0", "b"))
        client.reward("0", 1), client.say(**named("0", "b")), client.reward("0", 0)
    assert [(t.task_id, t.text, t.reward) for t in forks(finished)] == [("a", "one", 1), ("b", "two", 0)]


def test_a_name_that_idled_out_cannot_go_on_or_be_rewarded(tokenizer):
    with serving(reciting(tokenizer, "one"), idle_seconds=0.05) as (client, finished):
        first = client.say(**named("mine"))
        until(lambda: finished)
        for call in (lambda: client.say(reply(first), **named("mine")), lambda: client.reward("mine", 1)):
            with pytest.raises(openai.ConflictError, match="'idle'"):
                call()
    assert earned(tokenizer, finished) == [(None, ["one"])]


def test_an_idle_episode_whose_delivery_fails_is_delivered_later_and_once(tokenizer):
    down, finished = [OSError("down")] * 2, []

    def deliver(result):
        if down:
            raise down.pop()
        finished.append(result)

    with Server(reciting(tokenizer, "one"), on_episode=deliver, idle_seconds=0.02) as server:
        Client(base_url=f"{server.url}/v1", api_key="none").say()
        until(lambda: finished)
    assert earned(tokenizer, finished) == [(None, ["one"])]


@pytest.mark.parametrize("kind", [OSError, InputError, BackendError, RolloutError])
def test_a_failed_delivery_is_the_servers_fault_whatever_it_raises(tokenizer, kind):
    down, finished = [kind("down")], []

    def deliver(result):
        if down:
            raise down.pop()
        finished.append(result)

    with Server(reciting(tokenizer, "one"), on_episode=deliver) as server:
        client = Client(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        with pytest.raises(openai.APIStatusError) as caught:
            client.reward(name := client.say().id, 1)
        assert caught.value.status_code == 500
        client.reward(name, 1)
    assert earned(tokenizer, finished) == [(1, ["one"])]


def test_an_episode_that_cannot_be_saved_holds_up_no_other(tokenizer, tmp_path):
    def save(result):
        writer.add(replace(result, group=[replace(t, sample=2**64) if t.text == "bad" else t for t in result.group]))

    with RunWriter(tmp_path / "run", {}) as writer:
        server = Server(reciting(tokenizer, "before", "bad", "after", "open"), on_episode=save)
        with pytest.raises(RolloutError, match="1 episodes could not be delivered"), server:
            client = Client(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            client.reward(client.say().id, 1)
            with pytest.raises(openai.InternalServerError):
                client.reward(client.say().id, 2)
            client.reward(client.say().id, 3), client.say()
    assert [(t.text, t.reward) for t in read_run(tmp_path / "run")] == [("before", 1), ("after", 3), ("open", None)]
