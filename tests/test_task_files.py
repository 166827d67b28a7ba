import csv
import gzip
import io
import json
import os
import random
import re
import shutil
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PERSON, closed

from rollout import Choice, InputError, JsonSchema, Regex, RewardError, Task
from rollout.rewards import exact_match, numeric_match
from rollout.task_files import BadRow, RowFormat, json_files, open_source, read_tasks

CHAT = [{"role": "user", "content": 'Who; "and", why?\n'}]
CITY = closed(city={"type": "string", "maxLength": 9})
ROWS = [
    {"id": "007", "prompt": CHAT, "schema": PERSON, "answer": "a"},
    {"id": "b", "prompt": CHAT, "regex": "[0-9]+", "budget": 5, "answer": "01"},
    {"prompt": CHAT, "schema": CITY, "answer": "ü\u2028,\nb"},
]
TASKS = [
    Task(CHAT, JsonSchema(PERSON), 9, "007", {"answer": "a"}),
    Task(CHAT, Regex("[0-9]+"), 5, "b", {"answer": "01"}),
    Task(CHAT, JsonSchema(CITY), 9, "row-2", {"answer": "ü\u2028,\nb"}),
]
NAMES = ["id", "prompt", "schema", "regex", "budget", "answer"]
FULL = [dict.fromkeys(NAMES) | row for row in ROWS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(**options):
    cells = [[json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in FULL]
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows([NAMES, *cells])
    return file.getvalue()


def tasks(place, *form, **options):
    return list(read_tasks(open_source(place, **options), None, 9, RowFormat(*form)))


@pytest.fixture
def read(tmp_path):
    def read(name, content, *form):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tasks(tmp_path / name, *form)

    return read


SAVED = {
    "clean.jsonl": lines(ROWS),
    "clean.ndjson": lines(ROWS),
    "no suffix": lines(ROWS),
    "blank lines.jsonl": "\n" + lines(ROWS).replace("\n", "\n  \n").rstrip(),
    "case.jsonl": lines(ROWS).replace('"id"', '"ID "').replace('"budget": 5', '"BUDGET": "5"'),
    "nulls.jsonl": lines(FULL).replace('"budget": 5', '"budget": 5.0'),
    "schema as text.jsonl": lines([{**ROWS[0], "schema": json.dumps(PERSON)}, *ROWS[1:]]),
    "lines.json": lines(ROWS),
    "array.json": json.dumps(ROWS),
    "indented.JSON": "\n" + json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS) + "\n",
    "clean.csv": table(),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "sheet.csv": "My prompts,,,,,\n\n" + table().replace("id,prompt", "ID, Prompt ") + ",,,,,\n\n",
    "pandas.csv": pd.DataFrame(
        [row | {"schema": row["schema"] and json.dumps(row["schema"])} for row in FULL]
    ).to_csv(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(read, name):
    assert read(name, SAVED[name]) == TASKS
    assert read(name, "\ufeff" + SAVED[name].replace("\n", "\r\n")) == TASKS
    assert read(f"{name}.gz", gzip.compress(SAVED[name].encode())) == TASKS


def test_a_table_typed_with_spaces_after_its_commas(read):
    assert read("p.csv", 'prompt, regex, budget\na, "b,c", 1.2E+01') == [Task("a", Regex("b,c"), 12, "0")]
    assert read("p.csv", "prompt,regex\na, b")[0].constraint == Regex(" b")


def test_a_json_array_is_read_in_pieces_of_any_size(read, monkeypatch):
    rng = random.Random(0)
    for size in range(2, 40):
        monkeypatch.setattr(json_files, "_PIECE", size)
        prompts = ["".join(rng.choices('a ]},"\\\n😀', k=rng.randrange(1, 30))) for _ in range(9)]
        content = json.dumps([{"prompt": p} for p in prompts], indent=rng.choice([None, 1]), ensure_ascii=size % 2)
        assert [task.prompt for task in read("p.json", content)] == prompts


def test_arrow_sources_give_each_row_its_own_schema(tmp_path):
    merged = pa.Table.from_pylist(FULL)
    assert merged.to_pylist()[0]["schema"] != PERSON
    pq.write_table(merged, tmp_path / "p.parquet")
    datasets.Dataset(merged).save_to_disk(tmp_path / "one")
    splits = {"train": datasets.Dataset(merged[:1]), "test": datasets.Dataset(merged)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "two")
    assert tasks(tmp_path / "p.parquet") == tasks(tmp_path / "one") == tasks(tmp_path / "two", split="test") == TASKS
    assert tasks(tmp_path / "two") == TASKS[:1]
    with pytest.raises(InputError, match="one of train, test"):
        tasks(tmp_path / "two", split="dev")
    with pytest.raises(InputError, match="`subset` does not apply"):
        tasks(tmp_path / "one", subset="main")


@pytest.mark.parametrize("schema", [{"const": None}, {"enum": [{"a": None}]}])
def test_a_null_that_arrow_may_have_filled_in_is_not_guessed_at(tmp_path, schema):
    rows = [{"prompt": "a", "schema": {"type": "string"}}, {"prompt": "a", "schema": schema}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    good, bad = tasks(tmp_path / "p.parquet")
    assert (good.constraint, "as JSON text" in bad.cause) == (JsonSchema({"type": "string"}), True)


@pytest.mark.parametrize("place", ["data/train.parquet", "data", "saved"])
def test_json_and_audio_columns_arrive_as_they_were_stored(tmp_path, place):
    call = {"function": {"name": "f", "arguments": {"x": None, "y": 0.7}}}
    prompt, schema = [{"role": "assistant", "tool_calls": [call]}, *CHAT], {"enum": [0.3, 10**30, {"a": None}]}
    audio, json_ = {"bytes": b"RIFF", "path": "a.wav"}, datasets.Json()
    features = datasets.Features(prompt=datasets.List(json_), schema=json_, answer=json_, audio=datasets.Audio())
    stored = {"prompt": list(map(json.dumps, prompt)), "schema": json.dumps(schema), "answer": "007", "audio": audio}
    data = datasets.Dataset(pa.Table.from_pylist([stored]).cast(features.arrow_schema))
    data.to_parquet(tmp_path / "data/train.parquet")
    data.save_to_disk(tmp_path / "saved")
    assert tasks(tmp_path / place) == [Task(prompt, JsonSchema(schema), 9, "0", {"answer": "007", "audio": audio})]


def test_a_parquet_file_may_have_types_that_datasets_lacks(tmp_path):
    key, counts = UUID(int=7), pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))
    pq.write_table(pa.table({"prompt": ["a"], "key": [key], "counts": counts}), tmp_path / "p.parquet")
    assert tasks(tmp_path / "p.parquet") == [Task("a", None, 9, "0", {"key": key, "counts": {"a": 1}})]


@pytest.mark.parametrize(
    ("name", "option", "content", "prompt"),
    [
        ("p.csv", "quoting: 3", b'prompt\n"a"', '"a"'),
        ("p.csv", "comment: '#'", b"prompt\n#note\na", "a"),
        ("p.csv", "encoding: latin-1", b"prompt\n\xe9", "é"),
        ("p.csv", "sep: ';'", b"prompt;x\n007;1", "007"),
        ("p.json", "field: rows", b'{"rows": [{"prompt": "a"}]}', "a"),
    ],
)
def test_a_cards_reading_options_hold(tmp_path, name, option, content, prompt):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {option}\n---\n"
    (tmp_path / "README.md").write_text(card)
    (tmp_path / name).write_bytes(content)
    assert [task.prompt for task in tasks(tmp_path)] == [prompt]


def test_a_split_of_tar_files_is_read_through_datasets(tmp_path):
    (tmp_path / "train").mkdir()
    (text := tmp_path / ".text").write_text("a")
    with tarfile.open(tmp_path / "train/0.tar", "w") as tar:
        for key in "xyz":
            tar.add(text, f"{key}.txt")
    assert [task.prompt for task in tasks(tmp_path, {"prompt": "txt"}, split="train")] == ["a"] * 3


def test_a_hub_name_is_streamed_at_one_commit(tmp_path, monkeypatch):
    """A local folder stands in for the repository, and a file system in memory for its files' URLs."""
    (tmp_path / "test.jsonl").write_text(lines(ROWS))
    fsspec.filesystem("memory").pipe("/hub/test.jsonl.gz", gzip.compress(lines(ROWS).encode()))
    asked, load = [], datasets.load_dataset_builder

    def stand_in(name, subset, revision):
        asked.append((name, subset, revision))
        builder = load(str(tmp_path), cache_dir=str(tmp_path / ".cache"))
        builder.config.data_files["test"] = ["memory://hub/test.jsonl.gz"]
        return builder

    monkeypatch.setattr(datasets, "load_dataset_builder", stand_in)
    monkeypatch.setattr(
        "huggingface_hub.HfApi.dataset_info", lambda _, name, revision, **__: SimpleNamespace(sha=f"at {revision}")
    )
    assert tasks("owner/name@v1", subset="main", split="test") == TASKS
    assert asked == [("owner/name", "main", "at v1")]
    assert open_source("owner/name@v1").fingerprint() == "at v1"
    for typo in ("data/promts.jsonl", "./a/b", "prompts"):
        with pytest.raises(InputError, match="no prompts file"):
            open_source(typo)


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[lines(ROWS), "utf-8"], daemon=True).start()
    assert tasks(tmp_path / "pipe") == TASKS


def test_columns_and_templates(read):
    content = lines([{"Q": "{{ 1 + 1 }} <b>", "schema": "SQL", "tools": {"b": "é", "a": 1}, "id": 1}, {"tools": 1}])
    template = [{"role": "user", "content": "{{ q }} {{ db }} {{ tools }}{% if hint %}{{ hint }}{% endif %}\n"}]
    good, bad = read("p", content, {"db": "schema", "old": "id"}, template)
    assert good.prompt == [{"role": "user", "content": '{{ 1 + 1 }} <b> SQL {"b": "é", "a": 1}\n'}]
    assert (good.id, good.constraint, list(good.columns)) == ("0", None, ["Q", "tools", "db", "old"])
    assert "line 2: prompt_template fails on it" in bad.cause
    assert read("p.csv", "Title\nPrompt;Question\nold;new", {"prompt": "question"}) == [Task("new", None, 9, "0")]
    assert read("p", lines([{"prompt": "a", "constraint": {"type": "choice", "options": ["x"]}}]))[
        0
    ].constraint == Choice(["x"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p", b"[" * 10**5, "line 1: it is not valid JSON"),
        ("p", b'{"prompt": "a", "budget": "1.000"}', "line 1: a budget is a whole number"),
        ("p", b'{"prompt": "a", "regex": "a", "schema": {}}', "line 1: it has more than one constraint"),
        ("p", b'{"prompt": "a", "Prompt": "b"}', "line 1: it has two columns"),
        ("p.json", b"[3,", "row 1: it is not a JSON object"),
        ("p.csv", b"prompt,x\na, b,c", "line 2: it has 3 cells"),
        ("p.csv", b"prompt,x\na", "line 2: it has 1 cells"),
        ("p.csv", b'prompt,x\n"a" b,c', "line 2: its quotes"),
    ],
)
def test_a_bad_row_is_refused_alone(read, name, content, cause):
    ending = {"p": b'\n{"prompt": "ok"}', "p.json": b'{"prompt": "ok"}]', "p.csv": b"\nok,1"}[name]
    bad, good = read(name, content + ending)
    assert (type(bad), bad.task_id, good.prompt, good.id) == (BadRow, "0", "ok", "1")
    assert bad.cause.startswith(cause)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.jsonl", "\n", "no rows"),
        ("p.jsonl", '{"question": "a"}', r"its columns are \['question'\]. `columns`"),
        ("p.json", json.dumps(ROWS)[:-9], "row 3: it is not valid JSON"),
        ("p.json", json.dumps(ROWS)[:-1], "row 4: it is not valid JSON"),
        ("p.json", json.dumps(ROWS) * 2, "goes on after its array"),
        ("p.csv", "question\na", "no header with a column called 'prompt'"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "café"}'.encode("latin-1"), r"not valid UTF-8 near .*caf\\xe9"),
        ("p.csv", "prompt\na".encode("utf-16"), "not valid UTF-8"),
        ("p.csv", 'prompt\na\n"b\nc\nd', "line 3: its quotes"),
        ("p.csv", "prompt,a,a\n1,2,3", "two columns"),
        ("p.csv", "Prompt,,\nby Ann,,\nid,prompt,answer\n1,a,2", "line 1 or 3 may be the header"),
        ("p.tsv", 'prompt\tanswer\n"To be\t1\nplain\t2\nsize 5"\t3', "line 2: its quote may"),
        ("p.json", pd.DataFrame({"prompt": ["a", "b"]}).to_json(), 'orient="records"'),
        ("p.parquet", "prompt", "cannot be read"),
        ("p.jsonl.gz", gzip.compress(lines(ROWS).encode(), mtime=0)[:-9], "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used_is_refused_whole(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


def test_a_file_that_changes_while_it_is_read_stops_the_reading(tmp_path):
    (tmp_path / "p").write_text(lines([{"prompt": "a"}] * 2000))
    os.utime(tmp_path / "p", (1, 1))
    rows = read_tasks(open_source(tmp_path / "p"), None, 9)
    (tmp_path / "p").write_text(lines([{"prompt": "b"}] * 2000))
    with pytest.raises(InputError, match="was changed"):
        list(rows)


ROW = {"q": "a", "null": None, "empty": "", "range": "1-5", "o": {"items": [1], "gap": None}, "list": [None]}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ hint|default('x') }}{{ null|default('y') }}{{ empty|default('z') }}{{ o.gap|default(0) }}", "xyz0"),
        ("{{ q }}{{ hint or '' }}{{ '!' if null }}{% if null is none and not o.keys %}?{% endif %}", "a?"),
        ("{{ range }} {{ o.items }} {{ o }}", '1-5 [1] {"items": [1], "gap": null}'),
        ("{% for i in range(2) %}{{ loop.index }}{{ q.upper() }}{% endfor %}{{ '{}'.format(q) }}", "1A2Aa"),
        *[(f"{{{{ {use} }}}}", None) for use in ("typo|trim", "q ~ null", "empty", "o.gap|trim", "list|join")],
        *[(f"{{{{ {use} }}}}", None) for use in ("o.keys", "q ~ q.upper", "dict", "null|tojson", "q|map('upper')")],
    ],
)
def test_a_template_prints_only_values(read, template, prompt):
    if prompt:
        assert read("p", lines([ROW]), None, template)[0].prompt == prompt
    else:
        with pytest.raises(InputError, match="prompt_template fails"):
            read("p", lines([ROW]), None, template)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'Prompt,,\n,,\nn,prompt,answer\n1,"a, b",1\n2,c,\n'),
        ("p.csv", "Prompt\nprompt;answer\na, b;1\nc;\n"),
        ("p.csv", 'prompt,answer\n"a, b",1\nAnswer,PROMPT\n,c\n'),
        ("p.csv", '"notes\n(optional)",prompt,answer,"more\nnotes"\nx,"a, b",1,\nx,c,,\n'),
        ("p.csv", 'prompt,answer,note\n"a, b",1,"a table:\nw,x,prompt,z\n"\nc,,\n'),
        ("p.tsv", 'prompt\tanswer\tnote\na, b\t1\t"two\nlines"\nc\t\t5"\n'),
        ("p.json", '{"prompt": "a, b",\n "answer": "1"}\n{"prompt": "c",\n "answer": null}\n'),
        ("p.json", '{"prompt": "a, b", "answer": "1"}\n{\n"prompt": "c", "answer": null}'),
    ],
)
def test_titles_headers_and_line_breaks(read, name, content):
    assert [(task.prompt, task.columns["answer"]) for task in read(name, content)] == [("a, b", "1"), ("c", None)]


def test_one_column_of_a_tsv_file_may_have_commas(read):
    assert [task.prompt for task in read("p.tsv", "prompt\na, b\nc")] == ["a, b", "c"]


def test_answers_in_a_table_score_as_they_were_meant(read):
    table = 'prompt;answer\na;\nb;"[""4"", ""four""]"\nc;[\'x\', \'4\']\nd;4.0\ne;[4, 5]\nf;1,125'
    answers = [task.columns["answer"] for task in read("p.csv", table)]
    assert exact_match(["4"] * 7, [*answers, '["4"]']) == [None, 1, 1, 1, 0, 0, 0]
    with pytest.raises(RewardError, match="decimal comma"):
        numeric_match(["1125"], answers[-1:])
    assert numeric_match(["1125"], [read("p.csv", 'prompt,answer\na,"1,125"')[0].columns["answer"]]) == [1]


@pytest.mark.parametrize("name", ["clean.jsonl", "clean.ndjson", "array.json", "semicolons.csv", "tabs.tsv"])
def test_a_folders_text_files_are_read_as_if_named(tmp_path, name):
    path = tmp_path / f"train{Path(name).suffix}"
    path.write_text(SAVED[name])
    assert tasks(tmp_path) == TASKS
    before = open_source(tmp_path).fingerprint()
    shutil.copy(path, second := path.with_stem("train_2"))
    assert re.match(rf"{second.name}, .*: its id is that of {path.name}, ", tasks(tmp_path)[3].cause)
    path.unlink()
    assert open_source(tmp_path).fingerprint() != before


def test_a_folder_of_mixed_formats_is_refused_and_not_read_in_part(tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text('{"prompt": "a"}')
    (tmp_path / "notes.txt").write_text("not data")
    assert len(tasks(tmp_path)) == 2
    (tmp_path / "c.csv").write_text("prompt\nc\n")
    with pytest.raises(InputError, match=r"c\.csv would be skipped"):
        tasks(tmp_path)


def test_messages_may_be_json_text_and_a_blank_id_is_no_other_rows(tmp_path):
    pq.write_table(pa.table({"id": [None, 0], "prompt": [json.dumps(CHAT), "a"]}), tmp_path / "p.parquet")
    assert tasks(tmp_path / "p.parquet") == tasks(tmp_path) == [Task(CHAT, None, 9, "row-0"), Task("a", None, 9, "0")]
