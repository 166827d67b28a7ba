import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from rollout import FreeText, RewardError, Task, Trajectory
from rollout.rewards import (
    Rewards,
    arguments_match,
    call_match,
    exact_match,
    import_reward,
    json_match,
    numeric_match,
)
from rollout.types import Sampling


def submit(rewards, *texts, info=(), **columns):
    arrays = [np.zeros(2, int)] * 4
    group = [
        Trajectory("t", i, *arrays, 1, text, "stop", FreeText(), 9, (0,), Sampling(), info=dict(info))
        for i, text in enumerate(texts)
    ]
    return rewards.submit(Task("a", columns=columns), group)


def score(rewards, *texts, **columns):
    return submit(rewards, *texts, **columns).result(timeout=30)


def plain(action):
    def reward(completions, **_):
        if "bad" in completions:
            action()
        return [len(completions)] * len(completions)

    return reward


def awaiting(action):
    async def reward(completions, **_):
        if "bad" in completions:
            await action()
        return [len(completions)] * len(completions)

    return reward


def spin():
    while True:
        pass


def swallow():
    try:
        time.sleep(1000)
    except BaseException:
        return


def own_alarm():
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
    signal.alarm(100)
    signal.alarm(0)
    time.sleep(1000)


class UnprintableError(Exception):
    def __str__(self):
        raise AttributeError


def raising(error):
    def action():
        raise error

    return plain(action)


async def exits():
    sys.exit(1)


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("reward", "threads", "cause"),
    [
        (plain(lambda: 1 / 0), 0, "ZeroDivisionError"),
        (raising(UnprintableError()), 0, "UnprintableError"),
        (raising(OSError("429 for 'http://me:pw@judge.test/v1?key=k'")), 0, "'http://judge.test/v1?key=hidden'"),
        (plain(sys.exit), 0, "SystemExit"),
        (plain(sys.exit), 2, "SystemExit"),
        (awaiting(exits), 0, "SystemExit"),
        (awaiting(cancelled), 0, "CancelledError"),
        (lambda **given: awaiting(exits)(**given), 0, "SystemExit"),
    ],
)
def test_a_completion_that_makes_a_reward_raise_fails_alone(reward, threads, cause):
    a, bad, b = score(Rewards([reward, lambda completions, **_: [1] * 3], threads=threads), "a", "bad", "b")
    assert (bad.reward, list(bad.rewards.values())) == (None, [1])
    assert cause in bad.error
    assert [(t.reward, t.error) for t in (a, b)] == [(3, None)] * 2  # scored in one call, as a pair


@pytest.mark.parametrize(
    ("reward", "threads"),
    [
        (plain(threading.Event().wait), 0),
        (plain(lambda: re.fullmatch("(a+)+b", "a" * 99)), 0),  # holds the GIL
        (plain(swallow), 0),
        (plain(own_alarm), 0),
        (plain(spin), 1),
        (awaiting(lambda: asyncio.sleep(1000)), 0),
        (awaiting(lambda: asyncio.to_thread(spin)), 0),
    ],
)
def test_a_completion_that_makes_a_reward_hang_fails_alone(reward, threads):
    good, bad = score(Rewards(reward, timeout=0.3, threads=threads), "a", "bad")
    assert (bad.reward, good.reward, good.error) == (None, 1, None)
    assert "did not return within 0.3 s" in bad.error


def test_an_async_reward_that_blocks_its_loop_does_not_stop_later_ones():
    rewards = Rewards(awaiting(lambda: time.sleep(1000)), timeout=0.3)
    assert "did not return" in score(rewards, "bad")[0].error
    assert score(rewards, "a")[0].reward == 1


@pytest.mark.slow
def test_the_process_exits_though_rewards_still_hang():
    code = """
from test_rewards import *
wait = threading.Event().wait
for reward, threads in [(plain(wait), 1), (awaiting(lambda: asyncio.to_thread(wait)), 0), (awaiting(wait), 0)]:
    assert "did not return" in score(Rewards(reward, timeout=0.1, threads=threads), "bad")[0].error
"""
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})" + code
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


def test_one_value_that_is_no_number_fails_one_trajectory():
    scored = score(Rewards(lambda **_: [True, np.nan, None, [1], np.float32(2)], timeout=None), *"abcde")
    assert [(t.reward, bool(t.error)) for t in scored] == [
        (1, False),
        (None, True),
        (None, False),
        (None, True),
        (2, False),
    ]


@pytest.mark.parametrize(("value", "weight"), [(1e308, 10), (1e200, 0), (1e20, 1e300)])
def test_a_reward_that_would_overflow_is_a_failure(value, weight):
    (t,) = score(Rewards(lambda **_: [value], [weight]), "a")
    assert (t.reward, "1e+30" in t.error) == (None, True)


def test_groups_are_scored_at_the_same_time():
    meeting, threaded = asyncio.Barrier(5), threading.Barrier(5)
    for rewards in (Rewards(awaiting(meeting.wait), timeout=20), Rewards(plain(threaded.wait), timeout=20, threads=5)):
        futures = [submit(rewards, "bad") for _ in range(5)]
        assert [future.result()[0].reward for future in futures] == [1] * 5


def test_async_rewards_do_not_queue_for_threads():
    meeting = threading.Barrier(256)
    rewards = Rewards(awaiting(lambda: asyncio.to_thread(meeting.wait)), timeout=20)
    futures = [submit(rewards, "bad") for _ in range(256)]
    assert [future.result()[0].reward for future in futures] == [1] * 256


def test_plain_functions_run_one_at_a_time_for_callers_on_other_threads():
    lock = threading.Lock()

    def alone():
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()

    rewards = Rewards(plain(alone))
    with ThreadPoolExecutor(4) as pool:
        assert [group[0].reward for group in pool.map(lambda _: score(rewards, "bad"), range(20))] == [1] * 20


def test_a_parameter_finds_its_column_in_any_letter_case():
    assert [t.reward for t in score(Rewards(exact_match), "a", "b", Answer="a")] == [1, 0]
    assert [t.reward for t in score(Rewards(exact_match), "a", "b", Answer="a", answer="b")] == [0, 1]


def test_an_episodes_messages_reach_the_reward_unless_a_column_has_that_name():
    rewards, info = Rewards(lambda messages, **_: list(map(len, messages))), {"messages": [{}, {}]}
    assert [score(rewards, "a", info=info, **columns)[0].reward for columns in ({}, {"messages": "abc"})] == [2, 3]


def test_a_file_of_rewards_runs_once_and_finds_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "beside_rewards.py").write_text("runs = []")
    (tmp_path / "r.py").write_text("from beside_rewards import runs\nruns.append(1)\nf = g = lambda: len(runs)")
    assert [import_reward(f"{tmp_path}/r.py:{name}")() for name in "fg"] == [1, 1]
    assert import_reward("json:loads") is import_reward("json.loads") is json.loads


F, G = {"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}
OPENAI = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
ACCEPTED = {"x": [1, 2], "unit": ["cm", ""], "box": [{"w": [3]}, ""]}


def call(**arguments):
    return json.dumps({"name": "f", "arguments": arguments})


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        (exact_match, "Paris", [" Paris\n", "hm</think>Paris", "a #### Paris"], ["paris", "Paris.", "Paris</think>"]),
        (exact_match, ["a", 7, True], ["a", "7", "true"], ["", "7.0"]),
        (
            numeric_match,
            "2 * 600 = <<2*600=1200>>1200\n#### 1,200",
            ["1200", "So $1,200.00.", r"\boxed{1{,}200} in 3 steps", "5 #### 1.2e3", "3-1200"],
            ["", "1200 or 1201", "-1200", "-$1200", "1200 ####", "200", "1200.001", "1/0", "9" * 5000, "1e999999999"],
        ),
        (numeric_match, 1 / 3, ["1/3", "0.3333333", r"\boxed{\frac{1}{3}}"], ["0.33", "3"]),
        (
            numeric_match,
            2,
            [
                r"\boxed{x = 2}",
                r"\sqrt{4} is $2$.",
                r"\boxed{2\text{ cm}^2}",
                r"2^\circ",
                r"\(\frac{3.0}{1.5}\)",
                "**2**",
            ],
            [r"\boxed{2\pi}", r"\sqrt{2}", r"\frac{\pi}{2}", "2 million", r"-\$2", "\N{EN DASH}2", "2 π", "3^2", "2x"],
        ),
        (
            numeric_match,
            2,
            [r"1 \times 2 = 2"],
            [r"\boxed{1, 2}", r"\boxed{2} \boxed{\frac{\sqrt{2}}{2}}", r"\boxed{- 2}"],
        ),
        (numeric_match, "10 thousand", [r"\boxed{10\,000}", r"\boxed{10,\!000}", "0.01 Million", "10\xa0000"], ["10"]),
        (numeric_match, 10**20 + 1, [str(10**20 + 1)], [str(10**20)]),
        (
            json_match,
            '{"a": [1, true], "b": "####"}',
            ['{"b": "####", "a": [1.0, true]}', 'x</think> {"a": [1, true], "b": "####", "c": null}'],
            ['{"a": [1, 1], "b": "####"}', '{"a": [true, 1], "b": "####"}', '{"a": [1, true]}', "{", "[" * 10**5, ""],
        ),
        (json_match, {"a": 1}, ['Here:\n```json\n{"a": 1}\n```', 'so #### {"a": 1}'], ['{"a": 2} {"a": 1}']),
        (
            call_match,
            OPENAI,
            [
                call(x=1.0),
                f"Hm.<tool_call>\n{call(x=1)}\n</tool_call>",
                '<|python_tag|>{"name": "f", "parameters": {"x": 1}}',
            ],
            [call(x=2), call(), call(x=1, y=1), json.dumps([F, F]), json.dumps(G), "no", "3"],
        ),
        (
            call_match,
            [F, G],
            [json.dumps([G, F]), f"{json.dumps(F)}; {json.dumps(G)}"],
            [json.dumps([F, F]), call(x=1)],
        ),
        (call_match, [], ["No tool fits."], [call(), "<tool_call>{"]),
        (
            arguments_match,
            ACCEPTED,
            [call(x=1), call(x=2.0, unit="cm", box={"w": 3})],
            [call(), call(x=True), call(x=1, unit="m"), call(x=1, y=1), call(x=1, box={}), json.dumps([F, F]), ""],
        ),
    ],
)
def test_built_in_rewards(reward, answer, right, wrong):
    texts, expected = right + wrong, [1] * len(right) + [0] * len(wrong)
    assert reward(texts, [answer] * len(texts)) == expected
    assert reward([[{"role": "assistant", "content": text}] for text in texts], [answer] * len(texts)) == expected
    assert reward(["a"], [None]) == reward(["a"], [""]) == [None]


@pytest.mark.parametrize(
    ("reward", "answer"),
    [
        (numeric_match, "1,5"),
        (numeric_match, "0,125"),
        (numeric_match, r"\sqrt{2}"),
        (numeric_match, r"\frac{\pi}{2}"),
        (call_match, {"name": "f", "args": {"x": 1}}),
        (json_match, "{"),
        (call_match, {"x": 1}),
        (arguments_match, {"x": 1}),
    ],
)
def test_an_unreadable_answer_is_a_failure_and_not_a_zero(reward, answer):
    with pytest.raises(RewardError, match="the row's answer"):
        reward(["1"], [answer])


def test_numbers_are_read_however_python_formats_them():
    rng = random.Random(0)
    for _ in range(300):
        value = rng.randrange(-(10**7), 10**7) / 10 ** rng.randrange(3)
        text = f"{rng.randrange(99)} apples give {value:{rng.choice(['.2f', ',.2f', '.9e', ''])}}."
        assert numeric_match([text] * 2, [str(Fraction(str(value))), value + 100]) == [1, 0], text
