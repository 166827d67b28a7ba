"""Environments and tools that are slow, fail, or return more than text."""

import asyncio
import json
import multiprocessing
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
from episodes import ALTERNATES, call_text, observations, play, saying, scripted, with_template
from pydantic import BaseModel

from rollout import InputError, Task
from rollout.agents import Agent, Step, ToolEnvironment

LEAK = OSError("cannot reach https://me:sesame@example.test/?key=sesame")


class Paying:
    def reset(self, task):
        return Step()

    def step(self, reply):
        return Step(reward=1)


def agent(tokenizer, environment):
    return Agent(scripted(tokenizer, saying(tokenizer, lambda _: "yes")), environment)


def seen(tokenizer, tool, **options):
    (t,) = play(tokenizer, [call_text(tool.__name__, "{}"), "ok"], ToolEnvironment([tool], **options))
    return observations(t)[0]


def test_structured_results_reach_the_model_as_json(tokenizer):
    class Weather(BaseModel):
        city: str = "Oslo"

    @dataclass
    class Point:
        x: object

    def read():
        return [Weather(), Point(np.int64(5)), np.eye(2, dtype=np.float32), {np.int64(1): np.bool_(True)}, {3}]

    assert json.loads(seen(tokenizer, read)) == [{"city": "Oslo"}, {"x": 5}, [[1, 0], [0, 1]], {"1": True}, [3]]


def test_a_tool_that_swallows_its_cancellation_still_times_out(tokenizer):
    release = threading.Event()

    async def stubborn():
        for _ in range(1000):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0 if release.is_set() else 0.01)
        return "late"

    assert seen(tokenizer, stubborn, timeout=0.05) == "Error: stubborn timed out after 0.05 s"
    release.set()


def test_an_exit_in_a_task_of_a_tool_stops_only_that_call(tokenizer):
    async def program():
        sys.exit(3)

    async def run():
        await asyncio.gather(program())

    assert seen(tokenizer, run) == "Error: RuntimeError: SystemExit: 3"


def test_episodes_run_in_a_forked_process(tokenizer):
    def paid():
        assert play(tokenizer, ["yes"], Paying)[0].reward == 1

    paid()
    child = multiprocessing.get_context("fork").Process(target=paid, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_constructors_may_be_slow_or_async(tokenizer):
    together = threading.Barrier(4, timeout=30)

    class Slow(Paying):
        def __init__(self):
            together.wait()

    async def make():
        return Paying()

    for environment in (Slow, make, lambda: make()):
        (group,) = agent(tokenizer, environment).generate([Task("go")], 4)
        assert [t.reward for t in group] == [1] * 4


def test_an_environment_is_closed_though_its_episode_stops_while_it_is_made(tokenizer):
    turns, failed, closed = iter([True, False]), threading.Event(), []

    class Sandbox:
        def __init__(self):
            if next(turns):
                failed.wait(30), threading.Event().wait(0.1)  # the other's failure stops the group meanwhile

        def reset(self, task):
            raise OSError("no room")

        def close(self):
            closed.append(self), failed.set()

    with pytest.raises(InputError, match="no room"):
        agent(tokenizer, Sandbox).generate([Task("go")], 2)
    assert len(closed) == 2


def test_a_failure_to_close_keeps_the_reward(tokenizer, caplog):
    class Stuck(Paying):
        def close(self):
            raise LEAK

    (t,) = play(tokenizer, ["yes"], Stuck)
    assert (t.reward, t.error) == (1, None)
    assert "failed to close: OSError: cannot reach" in caplog.text
    assert "sesame" not in caplog.text


def test_errors_are_kept_without_their_secrets(tokenizer, caplog):
    def fail():
        raise LEAK

    class Failing(Paying):
        def step(self, reply):
            fail()

    (late,), (early,) = play(tokenizer, ["yes"], Failing), agent(tokenizer, fail).stream([Task("go")])
    for text in (seen(tokenizer, fail), late.error, str(early.error), caplog.text):
        assert "OSError: cannot reach https://example.test" in text
        assert "sesame" not in text


def test_a_template_with_mistrals_rules_runs_a_tool_loop(tokenizer):
    def read():
        return "result"

    tokenizer, call = with_template(tokenizer, ALTERNATES), call_text("read", "{}")
    last = play(tokenizer, [call, call, "done"], ToolEnvironment([read]))[-1]
    assert (last.text, last.error, observations(last)) == ("done", None, ["result"] * 2)
    chat, tools = last.info["messages"][:-1], last.info["tools"]
    rendered = tokenizer.apply_chat_template(chat, tools, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(last.token_ids[: last.turns[-1].start]) == rendered
