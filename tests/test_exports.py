import json
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
import torch
from episodes import STRIPS_THINKING, call_text, saying, scripted, with_template
from made_up import CHAT, episode, group, saved
from support import PERSON, tiny_model

from rollout import JsonSchema, Regex, RolloutManager, Task, ToolCalls
from rollout.agents import Agent, ToolEnvironment
from rollout.cli import main
from rollout.exports import Export, writers
from rollout.report import write_report
from rollout.runs import RunWriter

TOOL = {"type": "function", "function": {"name": "age", "parameters": PERSON}}
CALLED = [
    {"role": "user", "content": "age", "name": "me"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 0.1}}}]},
    {"role": "tool", "content": "7"},
]
CHATS = [Task(CHAT, Regex("[a-z]{3}"), 9, "plain"), Task(CALLED, ToolCalls([TOOL]), 90, "tools")]
TEXTS = [Task("the answer is", JsonSchema(PERSON), 40, "person"), Task("yes ", Regex("[a-z]{3}"), 9, "word")]


def varied(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def sampled(model, tokenizer, tasks, **options):
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=varied, **options)
    groups = manager.generate(tasks, 4, seed=0)
    return manager, {(t.task_id, t.sample): t for group in groups for t in group}


def load(path, cache):
    if not path.suffix:
        return datasets.load_from_disk(path)
    kind = "json" if path.suffix == ".jsonl" else "parquet"
    return datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=cache)


@pytest.mark.parametrize(
    ("options", "samples", "left_out"),
    [
        ({}, [3], {"not among the best": 3}),
        ({"best": 2}, [3, 4], {"not among the best": 2}),
        ({"min_reward": 0.5}, [3, 4, 1], {"below the least reward": 1}),
        ({"min_reward": 1}, [3, 4], {"below the least reward": 2}),
        ({"min_reward": 0, "distinct": True}, [3, 1, 0], {"repeating another": 1}),
        ({"keep_cut": True}, [2], {"not among the best": 4, "cut short by the budget": 0}),
    ],
)
def test_which_samples_become_examples(tokenizer, options, samples, left_out):
    almost = 0.7 + 0.2 + 0.1
    result = group(tokenizer, [0, 0.5, 2, almost, almost, None, "failed"], cut=[2], texts="abcddef")
    export = Export([result], "sft", **options)
    assert list(export.dataset()["sample"]) == samples
    always = {"with a failed reward": 1, "cut short by the budget": 1, "without a reward": 1}
    assert export.left_out == {cause: count for cause, count in (always | left_out).items() if count}
    assert export.rows + export.left_out.total() == 7


def test_a_run_without_rewards_keeps_all_its_whole_answers(tokenizer, caplog):
    result = group(tokenizer, [None] * 3, cut=[1])
    assert list(Export([result], "sft").dataset()["sample"]) == [0, 2]
    assert "1 cut short by the budget" in caplog.text
    assert not len(Export([result], "sft", best=1).dataset())


@pytest.mark.parametrize(
    ("rewards", "shape", "options", "pairs"),
    [
        ([0.2, -1, 0.9, "failed", None], {}, {}, [(2, 1)]),
        ([1, 1, 0.7 + 0.2 + 0.1], {}, {}, []),
        ([0, 0.5, 1], {"cut": [0]}, {}, [(2, 1)]),
        ([0, 0.5, 1], {"cut": [0]}, {"keep_cut": True}, [(2, 0)]),
        ([0, 0.5, 1], {"texts": "aba"}, {}, [(2, 1)]),
        ([0.1, 0.3], {}, {"min_margin": 0.2}, [(1, 0)]),
        ([0.1, 0.3], {}, {"min_margin": 0.3}, []),
        ([0.1, 0.3], {}, {"min_reward": 0.5}, []),
    ],
)
def test_which_samples_become_a_pair(tokenizer, rewards, shape, options, pairs):
    export = Export([group(tokenizer, rewards, **shape)], "preference", **options)
    assert [(row["chosen_sample"], row["rejected_sample"]) for row in export.dataset()] == pairs
    assert 2 * export.rows + export.left_out.total() == len(rewards)


@pytest.mark.parametrize("kind", ["rl", "sft", "preference"])
def test_the_trie_and_a_run_give_the_same_rows_in_every_container(model, tokenizer, tmp_path, kind):
    options = {"chat_template_kwargs": {"style": "brief"}}
    manager, trajectories = sampled(model, tokenizer, CHATS, **options)
    flags = [] if kind == "rl" else ["--keep-cut"]
    expected = Export(manager, kind, keep_cut=bool(flags)).dataset().to_list()
    run = saved(manager.recorded(), tmp_path / "run", **options)
    for name in ("a.jsonl", "a.parquet", "a"):
        command = ["export", str(run), "--format", kind, "--output", str(tmp_path / "out" / name), *flags]
        assert main(command) == 0
        rows = list(load(tmp_path / "out" / name, tmp_path / "cache"))
        assert rows == expected or name == "a.jsonl"  # there `datasets` guesses the types
        assert main(command) == 2
    assert [json.loads(line) for line in (tmp_path / "out/a.jsonl").read_text().splitlines()] == expected
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a", "a.jsonl", "a.parquet"]
    for row in expected:
        if kind == "rl":
            t = trajectories[row["task_id"], row["sample"]]
            assert (row["token_ids"], row["logprobs"]) == (t.token_ids.tolist(), t.logprobs.tolist())
        else:
            assert row["prompt"] == {"plain": CHAT, "tools": CALLED}[row["task_id"]]
            assert row["chat_template_kwargs"] == {"style": "brief"}


@pytest.mark.parametrize("order", [1, -1])
def test_mixed_prompts_become_the_text_that_the_model_saw(model, tokenizer, tmp_path, order):
    manager, trajectories = sampled(model, tokenizer, [CHATS[0], TEXTS[1], Task([40, 41], Regex("a"), 3, "ids")])
    Export(list(manager.recorded())[::order], "sft", tokenizer=tokenizer).save(tmp_path / "a.parquet")
    rows = load(tmp_path / "a.parquet", tmp_path / "cache")
    assert len(rows) == 3
    for row in rows:
        t = trajectories[row["task_id"], row["sample"]]
        assert tokenizer.encode(row["prompt"]) == t.token_ids[: t.prompt_length].tolist()
        assert row["completion"] == t.text + "<|done|>" * int(t.task_id != "word" and t.token_ids[-1] != 0)


def test_only_the_models_turns_of_an_episode_train(tokenizer):
    first, second = episode(tokenizer, ["one", "two"], 1.0), episode(tokenizer, ["three"], 1.0)
    other = replace(episode(tokenizer, ["four", "five"], 0.0), sample=1)
    result = replace(group(tokenizer, []), group=[first, second, other])
    rows = Export([result], "sft").dataset()
    trained = [tokenizer.decode([label for label in row["labels"] if label >= 0]) for row in rows]
    assert trained == ["one<|done|>two<|done|>", "three<|done|>"]
    assert rows[0]["prompt"] + rows[0]["completion"] == first.info["messages"]

    rows = Export([result], "sft", text_only=True).dataset()
    assert [(len(row["prompt"]), *row["completion"]) for row in rows] == [
        (before, {"role": "assistant", "content": text}) for before, text in ((3, "one"), (5, "two"), (3, "three"))
    ]
    bare = replace(result, group=[replace(first, info={})])
    (whole,), (_, last) = (Export([bare], "sft", text_only=x, tokenizer=tokenizer).dataset() for x in (False, True))
    assert whole["prompt"] + whole["completion"] == last["prompt"] + "two<|done|>" == tokenizer.decode(first.token_ids)

    pairs = Export([result], "preference")
    assert (len(pairs.dataset()), pairs.left_out) == (0, {"of several turns": 2})
    early_cut = replace(first, turns=(replace(first.turns[0], finish_reason="budget"), first.turns[1]))
    assert not len(Export([replace(result, group=[early_cut, second])], "sft").dataset())


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def test_real_episodes_train_each_sampled_token_once(tokenizer, tmp_path):
    tokenizer = with_template(tokenizer, STRIPS_THINKING)
    lines = ["hm</think>" + call_text("add", '{"a": 1, "b": 2}'), "so</think>3"]
    manager = scripted(
        tokenizer, saying(tokenizer, lambda prompt: lines["<tool_response>" in prompt or "tool\n3" in prompt])
    )
    Agent(manager, ToolEnvironment([add]), thinking={"delimiter": "</think>"}).generate(
        [Task("go", budget=900)], seed=0
    )
    rows = Export(manager, "sft").dataset()
    trained = [tokenizer.decode([label for label in row["labels"] if label >= 0]) for row in rows]
    assert trained == [line + "<|done|>" for line in lines]  # the template rewrote the first turn, so there are two
    write_report(manager, tmp_path / "a.html")
    assert "1 groups · 1 samples" in (tmp_path / "a.html").read_text()


def test_a_servers_episodes_of_one_task_make_a_group(tokenizer, tmp_path):
    with RunWriter(tmp_path / "run", {"command": "serve"}) as writer:
        for task_id, sample, reward in (("a", 0, 0), ("b", 0, 1), ("a", 1, 1), ("b", 1, 0), ("a", 2, 0.5)):
            t = replace(episode(tokenizer, [str(sample)], reward), task_id=task_id, sample=sample)
            t.info["tools"] = [TOOL]
            writer.add(replace(group(tokenizer, [], task_id=task_id), group=[t]))
    pairs = Export(tmp_path / "run", "preference", tokenizer=tokenizer).dataset()
    assert [(row["task_id"], row["chosen"], row["rejected"]) for row in pairs] == [
        ("b", "0<|done|>", "1<|done|>"),
        ("a", "1<|done|>", "0<|done|>"),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output a.csv", "should end in .jsonl or .parquet"),
        ("--output a.jsonl --best 2", "best does not apply to the rl format"),
        ("--output a.jsonl --format sft --best 0", "from 1"),
        ("--output a.jsonl --format sft --min-reward nan", "finite"),
        ("--output a.parquet --format sft --min-reward 9", "nothing to export: 0 sft rows; samples left out: 2 below"),
        ("--output a --format sft --min-reward 9", "nothing to export"),
        ("--output a --public", "goes with --push"),
    ],
)
def test_mistakes_leave_nothing_behind(tokenizer, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    saved([group(tokenizer, [0, 1])], Path("run"))
    assert main(["export", "run", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_push_makes_a_new_private_repository(tokenizer, tmp_path, monkeypatch, capsys):
    repositories = {}

    def create(_, name, *, repo_type, private, exist_ok=False):
        if f"me/{name}" in repositories and not exist_ok:
            raise OSError("409 Conflict")
        repositories[f"me/{name}"] = [repo_type, private]
        return SimpleNamespace(repo_id=f"me/{name}")

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", create)
    monkeypatch.setattr(datasets.Dataset, "push_to_hub", lambda rows, name: repositories[name].extend(rows["sample"]))
    command = ["export", str(saved([group(tokenizer, [0, 1])], tmp_path / "run")), "--push"]
    assert (main([*command, "a"]), main([*command, "b", "--public"]), main([*command, "b"])) == (0, 0, 2)
    assert repositories == {"me/a": ["dataset", True, 0, 1], "me/b": ["dataset", False, 0, 1]}
    assert "Conflict" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_run(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_BATCH_ROWS", 64)
    result, peaks = group(tokenizer, [0, 1, 0.5, 1]), []
    for count in (100, 100, 600):
        export = Export(saved([result] * count, tmp_path / str(len(peaks))), "sft", min_reward=0)
        tracemalloc.start()
        export.save(tmp_path / f"{len(peaks)}.parquet")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert export.rows == 2400
    assert peaks[2] < 1.3 * peaks[1]


def stepped(name, tokenizer, dataset, folder):
    """Takes one step with one of TRL's trainers, on all rows. Returns the batch that it trained on."""
    import trl

    model, batches = tiny_model(tokenizer), []
    before = model.lm_head.weight.detach().clone()
    settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        **({"ref_model": tiny_model(tokenizer)} if name == "DPO" else {}),
        args=getattr(trl, f"{name}Config")(str(folder / "trained"), learning_rate=1e-3, **settings),
        train_dataset=dataset,
        processing_class=tokenizer,
    )
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: batches.append(collate(rows)) or dict(batches[-1])
    assert np.isfinite(trainer.train().training_loss)
    assert not torch.equal(before, model.lm_head.weight)
    return batches[0]


def exported(manager, kind, container, folder, **options):
    Export(manager, kind, keep_cut=True, **options).save(folder / container)
    return load(folder / container, folder / "cache")


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "container"), [(TEXTS, "a"), (CHATS, "a.jsonl"), (CHATS + TEXTS, "a.parquet")])
def test_sft_trainer_trains_on_exactly_the_models_tokens(model, tokenizer, tmp_path, tasks, container):
    manager, trajectories = sampled(model, tokenizer, tasks)
    dataset = exported(manager, "sft", container, tmp_path)
    batch = stepped("SFT", tokenizer, dataset, tmp_path)
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    chosen = [trajectories[row["task_id"], row["sample"]] for row in dataset]
    assert any(not t.loss_mask[t.prompt_length :].all() for t in chosen)  # forced tokens train too
    assert sorted((ids[seen == 1].tolist(), labels[labels >= 0].tolist()) for ids, seen, labels in rows) == sorted(
        (t.token_ids.tolist(), t.completion_ids.tolist()) for t in chosen
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks", "container", "ending"),
    [(TEXTS[:1], "a", "<|end|>"), (CHATS, "a.jsonl", "<|done|>\n"), (CHATS, "a.parquet", "<|done|>\n")],
)
@pytest.mark.parametrize("name", ["DPO", "SFT"])
def test_trainers_that_encode_the_text_see_the_sampled_prompt(
    model, tokenizer, tmp_path, tasks, container, ending, name
):
    manager, trajectories = sampled(model, tokenizer, tasks)
    if name == "DPO":
        dataset, columns = exported(manager, "preference", container, tmp_path), ("chosen_sample", "rejected_sample")
    else:
        dataset, columns = exported(manager, "sft", container, tmp_path, text_only=True), ("sample",)
    batch = stepped(name, tokenizer, dataset, tmp_path)
    trained = batch["completion_mask"] == 1 if name == "DPO" else batch["labels"] >= 0
    rows = zip(batch["input_ids"], batch["attention_mask"] == 1, trained, strict=True)
    chosen = [trajectories[row["task_id"], row[column]] for row in dataset for column in columns]
    assert sorted((ids[seen & ~own].tolist(), tokenizer.decode(ids[own])) for ids, seen, own in rows) == sorted(
        (t.token_ids[: t.prompt_length].tolist(), t.text + ending) for t in chosen
    )
