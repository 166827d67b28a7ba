import datetime
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from rollout import Choice, InputError, Regex, Result, Task, Trajectory, Turn, read_run
from rollout.cli import main
from rollout.runs import RunWriter, read_failures, read_results, read_rows, read_settings
from rollout.types import Sampling

DATA = Path(__file__).parent / "data"
TURNS = (
    Turn(1, 3, Regex("[0-9]+"), 5, Sampling(0.5, 3), "budget"),
    Turn(4, 6, Choice(["yes", "no"]), 4, Sampling(), "stop"),
)
EPISODE = Trajectory(
    task_id="episode",
    sample=0,
    token_ids=np.array([9, 8, 0, 7, 6, 0]),
    logprobs=np.array([0, -0.1, 0, 0, -2.5, 0], np.float32),
    loss_mask=np.array([0, 1, 0, 0, 1, 0], np.int8),
    versions=np.array([-1, 0, 0, -1, 1, 1], np.int32),
    prompt_length=1,
    text="yes",
    finish_reason="stop",
    constraint=TURNS[1].constraint,
    budget=4,
    end_token_ids=(0,),
    sampling=Sampling(),
    kept=np.array([0, 3, 0, 0, 2, 0], np.int32),
    reward=0.5,
    rewards={"a": 0.5, "b": None},
    turns=TURNS,
    info={"calls": [{"name": "f"}], "ü": None},
)
TASK = Task([{"role": "user", "content": "a"}], TURNS[0].constraint, 5, "episode", {"answer": [1]})
RESULT = Result(3, "episode", TASK, [EPISODE, replace(EPISODE, sample=1, reward=None, error="it failed")])


def assert_same(read, written):
    assert (read.index, read.task_id, read.task) == (written.index, written.task_id, written.task)
    for a, b in zip(read.group, written.group, strict=True):
        for field in fields(Trajectory):
            np.testing.assert_equal(getattr(a, field.name), getattr(b, field.name), field.name)


def test_episodes_come_back_whole_and_format_2_is_pinned(tmp_path):
    with RunWriter(tmp_path, {"config": {"seed": 1}}) as writer:
        writer.add(RESULT)
    for folder in (tmp_path, DATA / "run_format_2"):
        (result,) = read_results(folder)
        assert_same(result, RESULT)
        assert read_settings(folder) == {"format_version": 2, "complete": True, "config": {"seed": 1}, "shards": 1}
    assert pq.read_table(tmp_path / "part-000000.parquet") == pq.read_table(DATA / "run_format_2/part-000000.parquet")


def test_a_run_of_format_1_opens_whole_and_is_left_alone(tmp_path):
    (result,) = read_results(DATA / "run_format_1")
    first, second = result.group
    assert (first.task_id, first.sample, second.sample, first.reward, first.budget) == ("digits", 0, 1, 0.5, 5)
    assert (first.constraint.pattern, first.sampling.top_k, first.end_token_ids) == ("[0-9]+", 5, (0, 2))
    assert (first.turns, first.info, result.task.id) == ((), {}, "digits")
    assert re.fullmatch("[0-9]+", first.text)
    assert np.array_equal(first.kept > 0, first.loss_mask == 1)
    assert np.array_equal(first.versions == -1, np.arange(len(first.token_ids)) < first.prompt_length)
    assert list(read_rows(DATA / "run_format_1", ["sample", "info"])) == [{"sample": n, "info": "{}"} for n in (0, 1)]
    with pytest.raises(InputError, match="format version 1"):
        RunWriter(shutil.copytree(DATA / "run_format_1", tmp_path / "run"), {})


def test_a_writer_starts_again_flushes_on_demand_and_keeps_equal_groups_apart(tmp_path):
    for start in range(2):
        with RunWriter(tmp_path, {}) as writer, ThreadPoolExecutor(4) as pool:
            list(pool.map(writer.add, [RESULT] * 150))
            writer.flush()
            assert [len(result.group) for result in read_results(tmp_path)] == [2] * 150 * (start + 1)
            assert not read_settings(tmp_path)["complete"]


def test_a_refused_task_is_saved_as_a_failure(tmp_path):
    with RunWriter(tmp_path, {}) as writer:
        writer.add(replace(RESULT, group=[], error=InputError("why")))
    assert (list(read_failures(tmp_path)), read_settings(tmp_path)["shards"]) == ([("episode", "why")], 0)


def test_a_second_writer_and_a_folder_of_other_files_are_refused(tmp_path):
    with RunWriter(tmp_path / "run", {}), pytest.raises(InputError, match="another process is writing"):
        RunWriter(tmp_path / "run", {})
    with pytest.raises(InputError, match="neither a run nor an empty folder"):
        RunWriter(tmp_path, {})
    assert os.listdir(tmp_path) == ["run"]


def test_a_writer_whose_folder_was_deleted_leaves_the_next_run_alone(tmp_path):
    old = RunWriter(tmp_path / "run", {"seed": 1})
    old.add(replace(RESULT, group=RESULT.group[:1]))
    shutil.rmtree(tmp_path / "run")
    with RunWriter(tmp_path / "run", {"seed": 2}) as new:
        new.add(RESULT)
        new.flush()
        for write in (old.forget_failures, lambda: old.add_failure("a", "b"), old.close):
            with pytest.raises(InputError, match="was deleted"):
                write()
    assert (len(list(read_run(tmp_path / "run"))), read_settings(tmp_path / "run")["seed"]) == (2, 2)


def test_a_run_stays_in_its_folder_and_takes_no_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with RunWriter("run", {}) as writer:
        os.chdir("run")
        writer.add(RESULT)
    assert len(list(read_run("."))) == 2
    assert main(["export", ".", "--output", "out/rl.parquet"]) == 2
    assert "inside the run" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_retry_that_is_interrupted_leaves_the_run_incomplete(tmp_path):
    with RunWriter(tmp_path, {}) as writer:
        writer.add(RESULT)
        writer.add_failure("a", "b")
    writer = RunWriter(tmp_path, {})
    writer.forget_failures()
    writer.close(complete=False)
    assert not read_settings(tmp_path)["complete"]


def test_any_settings_are_recognised_again(tmp_path):
    rng = random.Random(0)
    pieces = [" ", "  ", "\n", "\t", "\x85", "\u2028", "\0", "é", "😀", "#", ": ", "'", '"', "\\", "no", "1", "a" * 50]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(300)]
    settings = {"a": [*texts, "1e3", "0o7", "2024-01-01", "null", "<<", "=", 1e-6, 1e22], "b": dict.fromkeys(texts)}
    for _ in range(2):
        with RunWriter(tmp_path, settings) as writer:
            writer.add(RESULT)
    assert read_settings(tmp_path).items() >= settings.items()


def test_columns_that_json_cannot_hold_do_not_stop_a_run(tmp_path):
    columns = {"day": datetime.date(2024, 1, 2), "raw": b"\xff", "array": np.arange(2), "odd": "\ud800"}
    with RunWriter(tmp_path, {}) as writer:
        writer.add(replace(RESULT, task=Task(np.array([9]), columns=columns)))
    (result,) = read_results(tmp_path)
    assert result.task.columns == {"day": "2024-01-02", "raw": "/w==", "array": [0, 1], "odd": "\ud800"}


def command(arguments, file_size=resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, resource.RLIM_INFINITY))
    sys.exit(main(arguments))


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_has_each_sample_exactly_once(model_folder, tmp_path):
    prompts, rng = 600, random.Random(0)
    rows = [{"prompt": f"value {n}", "regex": "[a-z]+", "budget": 1 if n == 50 else 3 + n % 9} for n in range(prompts)]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["generate", "--model", model_folder, "--prompts", str(tmp_path / "p.jsonl"), "--group-size", "3"]
    flags += ["--max-samples", "6", "--output"]
    run = tmp_path / "run"
    context = multiprocessing.get_context("forkserver")  # so that torch is imported only once
    context.set_forkserver_preload(
        ["rollout.cli.generate", "rollout.backends.embedded", "transformers.models.llama.modeling_llama"]
    )

    def launch(save_seconds, *limit):
        process = context.Process(target=command, args=([*flags, str(run), "--save-seconds", save_seconds], *limit))
        process.start()
        return process

    def shards():
        return len(list(run.glob("part-*")))

    for stop in [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]:
        enough, process = shards() + rng.randrange(1, 20), launch("0")
        while shards() < enough and process.is_alive():
            time.sleep(0.002)
        if stop == signal.SIGINT:
            os.kill(process.pid, signal.SIGSTOP)
            assert main([*flags, str(run)]) == 2  # a second writer
            os.kill(process.pid, signal.SIGCONT)
        time.sleep(rng.random() / 50)
        os.kill(process.pid, stop)
        process.join()
        assert process.exitcode == (-stop if stop == signal.SIGKILL else 130)
    (full_disk := launch("60", 4000)).join()  # run.yaml fits in so few bytes, and no shard does
    assert (full_disk.exitcode, read_settings(run)["complete"]) == (2, False)

    assert main([*flags, str(run)]) == main([*flags, str(tmp_path / "straight")]) == 1
    resumed, straight = (
        sorted((r["task_id"], r["sample"], r["task_index"], r["token_ids"]) for r in read_rows(folder))
        for folder in (run, tmp_path / "straight")
    )
    assert resumed == straight
    assert sorted((int(t.task_id), t.sample) for t in read_run(run)) == [
        (n, sample) for n in range(prompts) if n != 50 for sample in range(3)
    ]
    assert (run / "failures.yaml").read_text() == (tmp_path / "straight/failures.yaml").read_text()
    assert not list(run.glob(".*.tmp"))
