import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML
from support import PERSON, plain_logprobs, tiny_model, validator

from rollout import Task, is_held_out, read_run
from rollout.backends import load_backend
from rollout.cli import main
from rollout.cli.config import Config
from rollout.cli.provenance import open_run, reward_code
from rollout.cli.rows import Rows
from rollout.rewards import import_reward
from rollout.runs import read_failures, read_results, read_settings

ROOT = Path(__file__).parent.parent
CALL = {"name": "f", "arguments": {"x": 1}}
ROWS = [
    {"id": "person", "prompt": [{"role": "user", "content": "Who?"}], "schema": PERSON, "answer": "a"},
    {"id": 7, "prompt": "Digits:", "regex": "[0-9]+", "budget": 5, "answer": "1"},
    {"prompt": "über\u2028", "answer": "b"},
]
STOP = """import os, signal
def f(answer, **_):
    if answer[0] == 'a' and not os.path.exists('stopped'):
        os.mkdir('stopped')
        signal.raise_signal({signal})
    return [1] * 3
"""


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


@pytest.fixture
def generate(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scores.py").write_text("def half(completions, answer, **_):\n    return [0.5] * len(completions)\n")

    def run(rows, *flags):
        Path("prompts.jsonl").write_text(lines(rows), encoding="utf-8")
        options = [
            "--prompts",
            "prompts.jsonl",
            "--output",
            "run",
            "--budget",
            "24",
            "--group-size",
            "3",
            "--save-seconds",
            "0",
        ]
        return main(["generate", "--model", model_folder, *options, *flags])

    return run


def test_generate_and_export(generate, model, tokenizer, capsys):
    assert generate(ROWS, "--reward", "scores.py:half", "--top-k", "20", "--temperature", "0.8") == 0
    summary = capsys.readouterr().out
    trajectories = list(read_run("run"))
    cut = sum(t.finish_reason == "budget" for t in trajectories)
    assert re.search(rf"valid +9 \(100.0%\)\nclosed by budget +{cut} .*\ntokens/s +\d+.*\nmean reward +0.5\n", summary)
    assert sorted((t.task_id, t.sample) for t in trajectories) == [
        (i, n) for i in ("7", "person", "row-2") for n in range(3)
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
    assert dict(read_failures("run")) == causes
    assert causes["row-4"].startswith("line 5: it is not valid JSON")
    assert '"prompt" is missing' in causes["blank"]
    assert len(YAML().load(Path("run/failures.yaml"))) == 5
    assert len(datasets.load_dataset(str(Path("run").resolve()), split="train", cache_dir="cache")) == 9


@pytest.mark.parametrize("signal", [2, 15])
def test_an_interrupted_run_keeps_its_finished_groups(generate, signal, caplog):
    Path("stop.py").write_text(STOP.format(signal=signal))
    assert generate(ROWS[:2], "--reward", "stop.py:f") == 130
    assert [t.task_id for t in read_run("run")] == ["7"] * 3
    assert "was stopped" in caplog.text
    assert generate(ROWS[:2], "--reward", "stop.py:f") == 0
    assert [(result.task_id, result.index) for result in read_results("run")] == [("7", 1), ("person", 0)]


def test_config_values_keep_their_meaning(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: ~/m\nregex: '#+'  # a note\nschema: {enum: [NO, yes, 12:30, 1e-5]}\noutput: ~/a\nwandb: 'off'"
    )
    config = Config.load(str(tmp_path / "c.yaml"), {})
    assert (config.regex, config.json_schema, config.output) == (
        "#+",
        {"enum": ["NO", "yes", "12:30", 1e-5]},
        Path.home() / "a",
    )
    assert (config.model, config.wandb) == (str(Path.home() / "m"), "off")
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


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def test_a_changed_run_is_refused_with_the_reason(generate, capsys, model_folder, tokenizer):
    shutil.copytree(model_folder, "model")
    Path("s.json").write_text('{"type": "integer"}')
    flags = ["--model", "model", "--schema", "s.json", "--reward", "scores.py:half"]
    rows = [*ROWS, {"prompt": "a", "budget": 1}]  # a failed prompt is tried again, so the model loads
    assert generate(rows, *flags) == 1
    before = contents("run")

    def refused(rows, reason, *more):
        assert generate(rows, *flags, *more) == 2
        assert reason in capsys.readouterr().err
        assert contents("run") == before

    refused(rows, "config.seed was 0, and is now 1", "--seed", "1")
    refused(rows[1:], "inputs.prompts")
    for path, old, new, reason in [
        ("s.json", "integer", "string", "inputs.constraint"),
        ("scores.py", "0.5", "0.25", "inputs.reward_code"),
        ("model/chat_template.jinja", "assistant", "model", "model.files"),
    ]:
        text = Path(path).read_text()
        Path(path).write_text(text.replace(old, new))
        refused(rows, reason)
        Path(path).write_text(text)
    assert generate(rows, *flags, "--max-samples", "2") == 1
    assert read_settings("run")["changes"] == ["from shard 3: config.max_samples was None, and is now 2"]
    assert "9 (9 from before)" in capsys.readouterr().out
    assert len(YAML().load(Path("run/failures.yaml"))) == 1
    before = contents("run")
    tiny_model(tokenizer, seed=1).save_pretrained("model")
    refused(rows, "model.files", "--max-samples", "2")


def test_an_outage_of_the_rewards_stops_the_run_and_a_resume_tries_again(generate, capsys):
    Path("r.py").write_text("def f(id_, **_):\n    id_[0] in (0, 2) or open('up').close()\n    return [1] * len(id_)")
    rows = [{"prompt": "a", "id_": n, "budget": 2} for n in range(8)]
    flags = ["--reward", "r.py:f", "--max-samples", "3", "--max-failed-groups", "3", "--regex", "a"]
    assert generate(rows, *flags) == 2
    assert "3 groups in a row got no reward" in capsys.readouterr().err
    Path("up").touch()
    assert generate(rows, *flags) == 1
    assert {r.index: r.group[0].reward for r in read_results("run")} == dict.fromkeys(range(8), 1) | {1: None}


@pytest.mark.parametrize(("old", "new"), [("* len", "* 1 * len"), ("0.5", "0.7")])
@pytest.mark.parametrize("made", ["Judge(0.5)", "Judge(0.5).__call__", "partial(Judge(1), x=0.5)"])
def test_a_changed_object_or_partial_is_another_reward(tmp_path, made, old, new):
    code = f"""from functools import partial
class Judge:
    def __init__(self, x):
        self.x = x
    def __call__(self, completions, **_):
        return [self.x] * len(completions)
f = {made}
"""
    digests = []
    for text in (code, f"# a note\n{code}", code.replace(old, new)):
        (tmp_path / "r.py").write_text(text)
        digests.append(reward_code(f"{tmp_path}/r.py:f"))
    assert digests[0] == digests[1] != digests[2]


def test_a_pilot_run_is_continued_with_a_higher_limit(generate):
    assert [generate(ROWS, *flags) for flags in (["--limit", "1"], [], ["--output", "whole"])] == [0, 0, 0]
    assert {(t.task_id, t.sample, t.text) for t in read_run("run")} == {
        (t.task_id, t.sample, t.text) for t in read_run("whole")
    }


def test_a_run_inside_its_prompts_is_refused(generate, capsys):
    assert generate(ROWS, "--prompts", ".") == 2
    assert "would be read as prompts" in capsys.readouterr().err


def test_an_export_with_another_tokenizer_is_refused(generate, model_folder, capsys):
    generate(ROWS)
    path = Path(shutil.copytree(model_folder, "other"), "tokenizer.json")
    saved = json.loads(path.read_text())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(saved))
    flags = ["export", "run", "--format", "sft", "--keep-cut", "--output", "sft.jsonl", "--tokenizer"]
    assert (main([*flags, "other"]), main([*flags, model_folder])) == (2, 0)
    assert "sampled with another tokenizer" in capsys.readouterr().err


def test_evaluate_says_how_many_prompts_it_left_out(model_folder, tmp_path, capsys):
    (tmp_path / "p").write_text(lines([{"prompt": "a", "answer": "a", "budget": 2}] * 9))
    flags = ["--prompts", str(tmp_path / "p"), "--held-out", "0.5", "--reward", "exact_match"]
    assert main(["evaluate", "--model", model_folder, *flags]) == 0
    assert re.search(f"left out +{sum(not is_held_out(n, 0.5) for n in range(9))} prompts", capsys.readouterr().out)


def test_a_finished_run_loads_no_model_and_keeps_its_status(generate, monkeypatch, capsys):
    Path("bad.py").write_text("def f(completions, answer, **_):\n    return [int(answer[0])] * len(completions)\n")
    assert generate(ROWS, "--reward", "bad.py:f") == 1
    before = contents("run")
    monkeypatch.delattr(Config, "manager")
    capsys.readouterr()
    assert generate(ROWS, "--reward", "bad.py:f") == 1
    assert re.search(r"mean reward +1\nfailed rewards +6\n", capsys.readouterr().out)
    assert contents("run") == before


def test_a_hub_model_is_resumed_at_the_commit_that_began_the_run(generate, model_folder, monkeypatch, capsys):
    revisions = []

    def load(name, _, revision=None):
        revisions.append(revision)
        backend = load_backend(name, model_folder)
        backend.tokenizer.chat_template += "changed" * (len(revisions) == 3)
        return backend

    monkeypatch.setattr("rollout.manager.load_backend", load)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "snapshots/abc/config.json")
    for status in (1, 1, 2):
        assert generate([ROWS[1], {"prompt": "a", "budget": 1}], "--model", "owner/name", "--regex", "ab") == status
    assert revisions == [None, "abc", "abc"]
    assert "tokenizer.chat_template was" in capsys.readouterr().err


def test_held_out_ids_are_the_others_at_any_seed(generate, model_folder):
    assert generate([{"prompt": "a", "budget": 2}] * 30, "--held-out", "0.3", "--seed", "5") == 0
    held = {task.id for task in Rows(Config(model="m", prompts="prompts.jsonl", held_out=0.3), held_out=True)}
    assert held == {str(n) for n in range(30) if is_held_out(n, 0.3)} != set()
    assert {t.task_id for t in read_run("run")} == {str(n) for n in range(30)} - held


def test_flags_for_columns_templates_and_weights(generate):
    flags = ["--column", "answer=gold", "--column", "id=key", "--prompt-template", "Q: {{ q }}", "--regex", "7"]
    flags += [
        "--reward",
        "numeric_match",
        "--reward-weight",
        "2",
        "--reward",
        "scores.py:half",
        "--reward-weight",
        "-1",
    ]
    assert generate([{"q": "3 + 4", "gold": 7, "key": "k"}], *flags) == 0
    (result,) = read_results("run")
    assert (result.task.prompt, result.task.id, result.task.columns) == ("Q: 3 + 4", "k", {"q": "3 + 4", "answer": 7})
    assert (result.group[0].reward, result.group[0].rewards) == (1.5, {"numeric_match": 1, "half": 0.5})


def test_the_backend_gets_only_the_options_that_were_set_and_the_run_no_secret(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "rollout.manager.load_backend", lambda *given, **options: seen.append((given, options)) or Mock(processor=None)
    )
    options = {"api_key": "hunter2", "max_step_tokens": 9}
    config = Config(
        model="m", backend="vllm", server="http://me:hunter2@127.0.0.1:1", backend_options=options, output=tmp_path
    )
    config.manager()
    assert seen == [(("vllm", "m"), {"server": config.server, **options})]
    open_run(config).close()
    assert "hunter2" not in (tmp_path / "run.yaml").read_text()
    assert read_settings(tmp_path)["config"]["backend_options"]["max_step_tokens"] == 9


def test_an_unknown_backend_option_is_named(generate, capsys):
    Path("c.yaml").write_text("backend_options: {speed: 11}")
    assert generate(ROWS, "c.yaml") == 2
    assert "has no option 'speed'" in capsys.readouterr().err
    assert generate(ROWS) == 0  # the folder had no trajectories, so other settings are welcome


@pytest.mark.slow
def test_wandb_gets_metrics_and_samples_and_a_resumed_run_the_same_id(generate, tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data: (logged.append((run.id, data)), log(run, data)))
    Path("stop.py").write_text(STOP.format(signal=2))
    Path("stop.py").write_text(
        Path("stop.py").read_text().replace("    return", "    print('hunter' + '2')\n    return")
    )
    monkeypatch.setattr(sys, "argv", ["rollout", "--server=http://me:hunter2@127.0.0.1:1"])
    flags = ["--wandb", "test", "--reward", "stop.py:f"]
    try:
        assert (generate(ROWS[:2], *flags), generate(ROWS[:2], *flags)) == (130, 0)
    finally:
        wandb.teardown()
    assert [
        (run, data["rollout/trajectories"], data["rollout/reward"], data["rollout/valid"]) for run, data in logged
    ] == [(read_settings("run")["wandb_id"], total, 1, 1) for total in (3, 6)]
    assert not [path for path in tmp_path.glob("wandb/**/*") if path.is_file() and b"hunter2" in path.read_bytes()]
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-*/files/media/table/**/*.json")]
    assert sorted(row[3] for table in tables for row in table["data"]) == sorted(t.text for t in read_run("run"))


@pytest.mark.parametrize("damage", ["newer", "cut", "missing"])
def test_a_damaged_run_is_refused_and_leaves_no_export(generate, capsys, damage):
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
        ("rewards: [exact]", "one of exact_match"),
        ("rewards: [numeric_match]", "missing a required argument: 'answer'"),
        ("rewards: [json_match]\nreward_weights: [1, 2]", "as many finite weights"),
        ("columns: {id: uid}", "no column 'uid'"),
        ("prompt_template: '{prompt}'", "double braces"),
        ("prompt_template: '{{ prompt'", "prompt_template, line 1"),
        ("prompt_template: '{{ qestion }}'", "it lacks qestion"),
        ("prompt_template: {{ prompt }}", "c.yaml cannot be read"),
        ("prompt_template: End with #### {{ prompt }}", "put the prompt_template in quotes"),
        ("prompt_template: [{role: user, content: }]", "rollout: prompt_template.0.content: Input should be"),
        ("wandb: off", "line 1: off would be text"),
        ("chat_template_kwargs:\n  enable_thinking: No", "line 2: No would be text"),
        ("backend_options: {engine: {trust_remote_code: no}}", "no would be text"),
        ("split: test", "is a file"),
        ("held_out: 1", "held_out"),
        ("held_out: 0.9999", "every prompt of"),
        ("top_k: 100000000000000000000", "top_k must be"),
        ("", "must hold an object"),
        ("chat_template_kwargs: {tokenize: false}", "may not set tokenize"),
        ("columns: {completions: prompt}\nprompt_template: '{{ prompt }}'", "may not be called 'completions'"),
        ("server: me:hunter2@host:1", "not 'host:1'"),
        ("workers: 2", "set backend to ray"),
    ],
)
def test_config_mistakes_are_reported_before_a_model_loads(tmp_path, capsys, config, message):
    (tmp_path / "c.yaml").write_text(config)
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}')
    flags = ["--model", "no-such-model", "--prompts", str(tmp_path / "p.jsonl"), "--output", str(tmp_path / "run")]
    assert main(["generate", str(tmp_path / "c.yaml"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_loads(path, smol, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = Config.load(str(path), {})
    assert all(callable(import_reward(name)) for name in config.rewards)
    tasks = list(Rows(config)) if config.prompts and Path(config.prompts).exists() else []
    assert all(isinstance(task, Task) for task in tasks)
    pairs = [(task.constraint, task.budget) for task in tasks] + [(config.default_constraint(), config.budget)]
    assert all(budget >= constraint.compile(smol).min_tokens for constraint, budget in pairs if constraint)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("think_then_answer", {"question": "2 + 2?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}),
        ("function_calls", {"prompt": "Call", "schema": {"const": CALL}, "accepted_arguments": {"x": [1]}}),
        ("extraction", {"text": "Ann", "expected": {"name": "Ann"}}),
    ],
)
def test_the_examples_run(generate, name, row):
    assert generate([row], str(ROOT / f"configs/{name}.yaml"), "--budget", "48") == 0
    assert {t.reward for t in read_run("run")} == {float(name == "function_calls")}


def test_a_file_of_another_format_is_refused_whole(generate, capsys):
    assert generate(["id,prompt", "1,hello"]) == 2
    assert "UTF-8 JSON Lines, unless its name ends in" in capsys.readouterr().err


def test_check(model_folder, tmp_path, capsys):
    (tmp_path / "s.json").write_text(json.dumps(PERSON))
    flags = ["check", "--model", model_folder, "--schema", str(tmp_path / "s.json")]
    assert main(flags) == 0
    least, shortest = re.match(r"least budget +(\d+) .*\nshortest output +(.*)", capsys.readouterr().out).groups()
    validator(PERSON).validate(json.loads(shortest))
    assert (main([*flags, "--budget", least]), main([*flags, "--budget", str(int(least) - 1)])) == (0, 2)
    assert main(["check", "--model", model_folder, "--regex", r"(a)\1"]) == 2
    assert "backreference" in capsys.readouterr().err


def test_help_loads_no_heavy_library_and_all_checks_come_before_torch(tmp_path):
    (tmp_path / "p.csv").write_text("question,answer\n1 + 1?,2\n")
    flags = ["generate", str(ROOT / "configs/think_then_answer.yaml"), "--prompts", "p.csv", "--output", "run"]
    code = f"""import sys, rollout.cli
assert 'numpy' not in sys.modules
from rollout.cli.config import Config
Config.manager = lambda _: sys.exit(7 + bool({{'torch', 'transformers'}} & sys.modules.keys()))
rollout.cli.main({flags})"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 7
