import json
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest
import torch
from make_shapes import SHAPES, write_shard
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling
from vision import IMAGE_TASKS, SMOL_VLM, assert_plain, chat, encoded, noise

from rollout import Boxes, Export, InputError, RolloutManager, Task, evaluate, read_results, read_run, write_report
from rollout.cli import main
from rollout.grounding import iou_reward
from rollout.rewards import Rewards
from rollout.runs import RunWriter, read_failures
from trainer_hooks import policy_logprobs

CONFIG = str(Path(__file__).parents[2] / "configs/shapes.yaml")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_run_is_true(model, processor, atol, **options):
    """Reads the shard's images anew, and returns their sizes."""
    sizes = set()
    with tarfile.open("shapes.tar") as tar:
        for result in read_results("run"):
            picture = PIL.Image.open(tar.extractfile(f"{result.task_id}.png"))
            assert (result.task.columns["width"], result.task.columns["height"]) == picture.size
            small = result.task.columns["image"].size
            assert max(small) == min(512, max(picture.size))
            prompt = chat(
                picture.resize(small, PIL.Image.Resampling.LANCZOS), result.task.prompt[0]["content"][1]["text"]
            )
            for t in result.group:
                assert (len(t.completion_ids) <= t.budget, t.error) == (True, None)
                for box in json.loads(t.text):
                    x1, y1, x2, y2 = box["box"]
                    assert (box["label"] in SHAPES, 0 <= x1 < x2 <= 1000, 0 <= y1 < y2 <= 1000) == (True, True, True)
                assert_plain(model, processor, prompt, t, atol, **options)
            sizes.add(small)
    trajectories = list(read_run("run"))
    with torch.no_grad():
        for t, found in zip(trajectories, policy_logprobs(model, processor, trajectories), strict=True):
            np.testing.assert_allclose(found, t.logprobs, atol=atol)
    return sizes


def test_a_shard_is_sampled_and_scored_past_a_corrupt_image(vlm_folder, vlm, processor, capsys):
    write_shard("shapes.tar", 2)
    with tarfile.open("shapes.tar", "a") as tar:
        Path("bad.png").write_bytes(encoded(noise(9, 9))[:70])
        tar.add("bad.png")
        write_shard("more.tar.gz", 1, seed=1)
        with tarfile.open("more.tar.gz") as more:
            for member in more:
                tar.addfile(member, more.extractfile(member))
    Path("c.yaml").write_text(Path(CONFIG).read_text().replace("longest_edge: 512", "longest_edge: 32"))
    flags = ["c.yaml", "--model", vlm_folder, "--group-size", "2"]
    assert main(["generate", *flags, "--output", "run"]) == 1
    ((key, cause),) = read_failures("run")
    assert (key, "cannot be decoded" in cause) == ("bad", True)
    assert len(assert_run_is_true(vlm, processor, 1e-4, do_image_splitting=False, size={"longest_edge": 32})) == 3
    assert main(["evaluate", *flags]) == 1
    assert "mAP50-95" in capsys.readouterr().out


@pytest.mark.slow
def test_smolvlm_grounds_the_shapes():
    write_shard("shapes.tar", 2)
    assert main(["generate", CONFIG, "--dtype", "float32", "--group-size", "2", "--output", "run"]) == 0
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    options = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    assert len(assert_run_is_true(model, AutoProcessor.from_pretrained(SMOL_VLM), 1e-3, **options)) == 2


def test_boxes_map_back_to_the_original_image(vlm, processor):
    manager = RolloutManager.from_pretrained(vlm, processor=processor, longest_side=20, reward_funcs=iou_reward)
    whole = Boxes(["cat"], frame=(1, 1), min_boxes=1, max_boxes=1)  # the only answer is the whole image
    columns = {"image": noise(200, 100), "boxes": [{"label": "cat", "box": [0, 0, 150, 100]}]}
    found = evaluate(manager, [Task("a", whole, 60, columns=columns)])
    assert (found.reward, found.detection["mAP50"]) == (0.75, pytest.approx(1))
    Rewards(lambda width, height, **_: []).check([Task("a", whole, 60, columns=columns)])
    with pytest.raises(InputError, match="200 by 100 once upright"):
        manager.generate([Task("a", whole, 60, columns=columns | {"width": 100, "height": "200"})])


def test_a_run_is_resumed_only_with_the_same_image_files(vlm_folder, capsys):
    Path("data").mkdir()
    Path("data/p.csv").write_text("prompt,image\nname,a.png\nage,b.png\nno image,\n")
    noise(20, 30).save("data/a.png")
    flags = ["generate", "--model", vlm_folder, "--prompts", "data/p.csv", "--budget", "3", "--output", "run"]
    assert main(flags) == 1
    noise(20, 30, 1).save("data/b.png")
    assert main(flags) == 0
    assert sorted((t.task_id, len(t.images)) for t in read_run("run")) == [("0", 1), ("1", 1), ("2", 0)]
    assert main([*flags, "--longest-side", "9"]) == 2
    noise(20, 30, 2).save("data/a.png")
    assert main(flags) == 2
    assert "task 0 with other images" in capsys.readouterr().err


def test_runs_exports_and_reports_carry_the_images(vlm, processor):
    def longer(completions, **_):
        return list(range(len(completions)))

    manager = RolloutManager.from_pretrained(vlm, processor=processor, reward_funcs=longer)
    results = list(manager.stream(IMAGE_TASKS[::-1], 4, seed=0))
    with RunWriter("run", {}) as writer:
        list(map(writer.add, results))
    for read, result in zip(read_results("run"), results, strict=True):
        assert (read.task.prompt, [t.images for t in read.group]) == (
            result.task.prompt,
            [t.images for t in result.group],
        )
    assert sum(len(cells or ()) for cells in pq.read_table("run/part-000000.parquet")["images"].to_pylist()) == 5
    originals = {r.task_id: [np.array(s.image.pil()).tolist() for s in r.group[0].images] for r in results}

    for source in ("run", manager):
        rl = Export(source).dataset().cast_column("images", datasets.List(datasets.Image()))
        sft, pairs = (Export(source, kind, keep_cut=True).dataset() for kind in ("sft", "preference"))
        assert (len(rl), len(sft), len(pairs)) == (20, 5, 5)
        for row in (*rl, *sft, *pairs):
            assert [np.array(picture).tolist() for picture in row["images"]] == originals[row["task_id"]]
    Export("run", "sft", keep_cut=True).save("sft.jsonl")
    for row in (*sft, *map(json.loads, Path("sft.jsonl").read_text().splitlines())):
        length = row["labels"].count(-100)
        batch = DataCollatorForVisionLanguageModeling(processor)([row])
        assert batch["input_ids"][0, :length].tolist() == row["input_ids"][:length]

    write_report("run", "report.html", tokenizer=processor.tokenizer)
    assert Path("report.html").read_text().count('<img src="data:image/jpeg;base64,') == 5


def test_reading_text_prompts_imports_no_image_library():
    code = "import sys, rollout.manager, rollout.cli.generate; assert not {'PIL', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
