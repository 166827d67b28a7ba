import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML
from support import PERSON, plain_logprobs, validator

from rollout import read_run, runs
from rollout.cli import main
from rollout.cli.config import Config
from rollout.task_files import BadRow, read_tasks

ROOT = Path(__file__).parent.parent
ROWS = [
    {"id": "person", "prompt": [{"role": "user", "content": "Who?"}], "schema": PERSON, "answer": "a"},
    {"id": 7, "prompt": "Digits:", "regex": "[0-9]+", "budget": 5, "answer": "1"},
    {"prompt": "über\u2028", "answer": "b"},
]


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


@pytest.fixture
def generate(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scores.py").write_text("def half(completions, answer, **_):\n    return [0.5] * len(completions)\n")

    def run(rows, *flags):
        Path("prompts.jsonl").write_text(lines(rows), encoding="utf-8")
        options = ["--prompts", "prompts.jsonl", "--output", "run", "--budget", "24", "--group-size", "3"]
        return main(["generate", "--model", model_folder, *options, *flags])

    return run


def test_generate_and_export(generate, model, tokenizer, capsys, monkeypatch):
    monkeypatch.setattr(runs.writing, "_SHARD_BYTES", 1)
    monkeypatch.setattr(runs.writing, "_BATCH_ROWS", 1)
    assert generate(ROWS, "--reward", "scores.py:half", "--top-k", "20", "--temperature", "0.8") == 0
    summary = capsys.readouterr().out
    trajectories = list(read_run("run"))
    cut = sum(t.finish_reason == "budget" for t in trajectories)
    assert re.search(rf"valid +9 \(100.0%\)\nclosed by budget +{cut} .*\ntokens/s +\d+.*\nmean reward +0.5\n", summary)
    assert sorted((t.task_id, t.sample) for t in trajectories) == [
        (i, n) for i in ("2", "7", "person") for n in range(3)
    ]
    for t in trajectories:  # what is on disk is enough to rebuild each token's distribution
        np.testing.assert_allclose(t.logprobs, plain_logprobs(model, tokenizer, t), atol=1e-4)
        if t.task_id == "person":
            validator(PERSON).validate(json.loads(t.text))

    assert main(["export", "run", "--format", "rl", "--output", "out/rl.jsonl"]) == 0
    exported = [json.loads(line) for line in Path("out/rl.jsonl").read_text().splitlines()]
    for row, t in zip(exported, trajectories, strict=True):
        assert (row["task_id"], row["sample"], row["text"], row["reward"]) == (t.task_id, t.sample, t.text, 0.5)
        assert all(
            row[name] == getattr(t, name).tolist() for name in ("token_ids", "logprobs", "loss_mask", "versions")
        )
    assert datasets.load_dataset(str(Path("run").resolve()), split="train", cache_dir="cache").to_list() == exported
    assert main(["export", "run", "--output", "out/rl.jsonl"]) == 2


def test_bad_rows_are_reported_and_the_others_still_run(generate, capsys):
    bad = [
        {**ROWS[0], "id": "tight", "budget": 3},
        "{oops",
        {"id": "blank"},
        ROWS[1],
        {"prompt": "a", "schema": {"type": "text"}},
    ]
    assert generate(ROWS + bad) == 1
    assert re.search(r"task tight: budget 3 is below the \d+ tokens", capsys.readouterr().err)
    causes = {failure["task_id"]: failure["error"] for failure in YAML().load(Path("run/failures.yaml"))}
    assert causes["4"].startswith("line 5: it is not valid JSON")
    assert '"prompt" is missing' in causes["blank"]
    assert len(YAML().load(Path("run/failures.yaml"))) == 5
    assert len(datasets.load_dataset(str(Path("run").resolve()), split="train", cache_dir="cache")) == 9


@pytest.mark.parametrize("signal", [2, 15])
def test_an_interrupted_run_keeps_its_finished_groups(generate, signal, caplog):
    Path("stop.py").write_text(
        "import signal\ndef f(answer, **_):\n"
        f"    if answer[0] == 'a':\n        signal.raise_signal({signal})\n    return [1] * 3\n"
    )
    assert generate(ROWS[:2], "--reward", "stop.py:f") == 130
    assert [t.task_id for t in read_run("run")] == ["7"] * 3
    assert "was stopped" in caplog.text


def test_config_values_keep_their_meaning(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: m\nregex: '#+'  # a note\nschema: {enum: [NO, yes, 12:30, 1e-5]}\noutput: ~/a"
    )
    config = Config.load(str(tmp_path / "c.yaml"), {})
    assert (config.regex, config.json_schema, config.output) == (
        "#+",
        {"enum": ["NO", "yes", "12:30", 1e-5]},
        Path.home() / "a",
    )
    (tmp_path / "k.json").write_text(json.dumps({"type": "choice", "options": ["😀"]}, indent="\t"))
    assert Config.load(None, {"model": "m", "constraint": tmp_path / "k.json"}).default_constraint().options == ["😀"]


def test_a_model_that_cannot_be_loaded_whole_is_refused(generate, model_folder, capsys):
    shutil.copytree(model_folder, "deeper")
    config = json.loads(Path("deeper/config.json").read_text())
    Path("deeper/config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    Path("empty").mkdir()
    for flags, message in [
        ("--model deeper", "random"),
        ("--model empty", "cannot be loaded"),
        ("--device cuda:99", "cuda:99"),
    ]:
        assert generate(ROWS, *flags.split()) == 2
        assert message in capsys.readouterr().err


def test_a_run_is_never_overwritten(generate, capsys):
    assert generate(ROWS) == 0
    assert generate(ROWS, "--seed", "1") == 2
    assert "Nothing is overwritten" in capsys.readouterr().err
    assert len(list(read_run("run"))) == 9


@pytest.mark.parametrize("damage", ["newer", "cut", "missing"])
def test_a_damaged_run_is_refused_and_leaves_no_export(generate, capsys, damage, monkeypatch):
    monkeypatch.setattr(runs.writing, "_SHARD_BYTES", 1)
    monkeypatch.setattr(runs.writing, "_BATCH_ROWS", 1)
    generate(ROWS)
    shard = Path("run/part-000002.parquet")
    if damage == "newer":
        pq.write_table(pq.read_table(shard).replace_schema_metadata({"reach_rollout_format": "99"}), shard)
    elif damage == "cut":
        shard.write_bytes(shard.read_bytes()[:100])
    else:
        shard.unlink()
    assert main(["export", "run", "--output", "out/rl.jsonl"]) == 2
    assert "part-000002.parquet" in capsys.readouterr().err
    assert not list(Path("out").iterdir())


def test_a_run_of_format_1_opens_whole():
    first, second = read_run(ROOT / "tests/data/run_format_1")
    assert (first.task_id, first.sample, second.sample, first.reward, first.budget) == ("digits", 0, 1, 0.5, 5)
    assert (first.constraint.pattern, first.sampling.top_k, first.end_token_ids) == ("[0-9]+", 5, (0, 2))
    assert re.fullmatch("[0-9]+", first.text)
    assert np.array_equal(first.kept > 0, first.loss_mask == 1)
    assert np.array_equal(first.versions == -1, np.arange(len(first.token_ids)) < first.prompt_length)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("group_sise: 4", "unknown setting 'group_sise' (did you mean 'group_size'?)"),
        ("budget: many", "budget: Input should be a valid integer"),
        ("budget: 4\nbudget: 5", "duplicate key"),
        ("regex: .* #### [0-9]+", "put the regex in quotes"),
        ("regex: #### [0-9]+", "put the regex in quotes"),
        ("schema: {name: a, schema: {type: string}}", "named wrapper"),
        ("group_size: 2000000", "group_size"),
        ("temperature: 0", "temperature must be"),
        ("regex: a\nschema: {}", "only one of"),
        ("rewards: [nowhere:f]", "'nowhere:f' cannot be imported"),
        ("- a", "key: value"),
        ("seed: 1", "no prompts file"),
    ],
)
def test_config_mistakes_are_reported_before_a_model_loads(tmp_path, capsys, config, message):
    (tmp_path / "c.yaml").write_text(config)
    flags = ["--model", "no-such-model", "--prompts", str(tmp_path / "none.jsonl"), "--output", str(tmp_path / "run")]
    assert main(["generate", str(tmp_path / "c.yaml"), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_loads(path, smol, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = Config.load(str(path), {})
    assert all(map(callable, config.reward_functions()))
    tasks = list(read_tasks(config.prompts, None, config.budget)) if config.prompts else []
    pairs = [(task.constraint, task.budget) for task in tasks] + [(config.default_constraint(), config.budget)]
    assert min(budget - constraint.compile(smol).min_tokens for constraint, budget in pairs if constraint) >= 0


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + lines(ROWS),
        lines(ROWS).replace("\n", "\r\n"),
        "\n" + lines(ROWS).replace("\n", "\n  \n").rstrip(),
        lines(ROWS).replace('"prompt"', '"Prompt"').replace('"id"', '"ID "').replace('"budget": 5', '"BUDGET": "5"'),
        lines([dict.fromkeys(("id", "schema", "regex", "budget")) | row for row in ROWS]).replace(
            '"budget": 5', '"budget": 5.0'
        ),
        lines([{**ROWS[0], "schema": json.dumps(PERSON)}, *ROWS[1:]]),
    ],
    ids=["bom", "crlf", "blank lines", "letter case", "nulls", "schema as text"],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "clean").write_text(lines(ROWS), encoding="utf-8")
    (tmp_path / "saved").write_bytes(text.encode())
    clean = list(read_tasks(tmp_path / "clean", None, 9))
    assert [(task.id, task.budget, task.columns) for task in clean] == [
        ("person", 9, {"answer": "a"}),
        ("7", 5, {"answer": "1"}),
        ("2", 9, {"answer": "b"}),
    ]
    assert list(read_tasks(tmp_path / "saved", None, 9)) == clean


def test_a_row_in_another_encoding_is_refused_alone(tmp_path):
    (tmp_path / "p").write_bytes('{"prompt": "é"}\n{"prompt": "a"}'.encode("latin-1"))
    bad, good = read_tasks(tmp_path / "p", None, 9)
    assert (bad, good.prompt) == (BadRow("0", "line 1: it is not valid UTF-8"), "a")


def test_a_file_of_another_format_is_refused_whole(generate, capsys):
    assert generate(["id,prompt", "1,hello"]) == 2
    assert "must be UTF-8 JSON Lines" in capsys.readouterr().err


def test_check(model_folder, tmp_path, capsys):
    (tmp_path / "s.json").write_text(json.dumps(PERSON))
    flags = ["check", "--model", model_folder, "--schema", str(tmp_path / "s.json")]
    assert main(flags) == 0
    least, shortest = re.match(r"least budget +(\d+) .*\nshortest output +(.*)", capsys.readouterr().out).groups()
    validator(PERSON).validate(json.loads(shortest))
    assert (main([*flags, "--budget", least]), main([*flags, "--budget", str(int(least) - 1)])) == (0, 2)
    assert main(["check", "--model", model_folder, "--regex", r"(a)\1"]) == 2
    assert "backreference" in capsys.readouterr().err


def test_help_and_constraints_load_no_heavy_library():
    code = "import sys, rollout.cli; assert 'numpy' not in sys.modules\n"
    code += "from rollout import Regex; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
