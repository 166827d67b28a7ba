import json
import random
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import walked_text

from rollout import Constraint, ConstraintError, InputError, RolloutManager, Task, ThinkThenAnswer, read_run
from rollout.cli import main
from rollout.constraints import Choice, Sequence
from rollout.evaluation import evaluate
from rollout.grounding import Box, Boxes, iou_reward, read_boxes
from rollout.grounding.metrics import Detections, Image, detection_metrics

LABELS = ["cat", "cat's toy", 'a "日本" [{']


def listed(*boxes):
    return [{"label": label, "box": corners} for label, *corners in boxes]


def answer(*boxes):
    return json.dumps(listed(*boxes), ensure_ascii=False)


def xywh(box):
    return [box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1]


def random_boxes(rng, most):
    corners = [(rng.randrange(8), rng.randrange(8)) for _ in range(rng.randrange(most + 1))]
    return [Box(rng.choice("ab"), x, y, x + rng.randrange(15, 22), y + rng.randrange(15, 22)) for x, y in corners]


@pytest.mark.parametrize("frame", [(1000, 1000), (1, 9), (10, 99), (640, 12345)])
def test_every_output_is_a_valid_list_within_its_budget(tokenizer, real_tokenizer, frame):
    rng = random.Random(0)
    for vocabulary, least in ((tokenizer, 1), (real_tokenizer, 2)):
        automaton = Boxes(LABELS, frame=frame, min_boxes=least, max_boxes=3).compile(vocabulary)
        for spare in (0, 0, 1, 2, 3, 4, 5, 7, 9, 12, 30, 200) * 2:
            boxes = json.loads(walked_text(automaton, automaton.min_tokens + spare, rng))
            assert least <= len(boxes) <= 3
            for box in boxes:
                x1, y1, x2, y2 = box["box"]
                assert (box["label"] in LABELS, 0 <= x1 < x2 <= frame[0], 0 <= y1 < y2 <= frame[1]) == (True,) * 3


def test_the_constraint_accepts_exactly_the_valid_boxes(tokenizer):
    constraint = Boxes(["cat"], frame=(101, 10))
    automaton = Constraint.from_json(constraint.to_json()).compile(tokenizer)
    for x1, x2, y1, y2 in product(*[(-1, 0, 8, 9, 10, 98, 99, 100, 101, 102)] * 2, *[(0, 8, 9, 10, 11)] * 2):
        assert automaton.accepts(answer(("cat", x1, y1, x2, y2))) == (0 <= x1 < x2 <= 101 and y1 < y2 <= 10)
    assert automaton.accepts("[]")
    assert not automaton.accepts(answer(("dog", 0, 0, 1, 1)))


def test_the_budget_masks_no_box_that_fits(smol):
    automaton, rng = Boxes(["cat"], min_boxes=1).compile(smol), random.Random(0)
    for _ in range(100):
        xs, ys = (sorted(rng.sample([0, 8, 9, 10, 98, 99, 100, 998, 999, 1000], 2)) for _ in "xy")
        boxes = [("cat", xs[0], ys[0], xs[1], ys[1])] * rng.randrange(1, 4)
        ids = [*smol.encode(answer(*boxes)), smol.eos_token_id]
        assert automaton.replay(ids, len(ids)).done


@pytest.mark.parametrize(
    "arguments", [{"labels": "cat"}, {"labels": [1]}, {"frame": (0, 5)}, {"frame": 5}, {"min_boxes": 3, "max_boxes": 2}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConstraintError):
        Boxes(**{"labels": ["cat"]} | arguments)


def test_boxes_map_back_to_the_original_image():
    expected = [Box(LABELS[2], 400, 0, 2000, 3000)]
    assert read_boxes("Not [] but " + answer((LABELS[2], 100, 0, 500, 1000)), 4000, 3000) == expected
    assert read_boxes(answer((LABELS[2], 40, 0, 200, 300)), 4000, 3000, frame=(400, 300)) == expected


def test_the_reward_is_that_of_the_best_matching():
    rng = random.Random(0)
    for _ in range(100):
        found, true = random_boxes(rng, 4), random_boxes(rng, 4)
        few, many = sorted((found, true), key=len)
        best = max(
            sum(
                mask.iou([xywh(a)], [xywh(b)], [0])[0, 0] for a, b in zip(few, picks, strict=True) if a.label == b.label
            )
            for picks in permutations(many, len(few))
        )
        columns = {"boxes": [json.dumps(listed(*true))], "width": ["50"], "height": [50], "frame": [[50, 50]]}
        (reward,) = iou_reward([[{"role": "assistant", "content": answer(*found)}]], **columns)
        assert reward == pytest.approx(2 * best / (len(found) + len(true)) if many else 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"boxes": [[0, 0, 5, 5]]}, "needs the columns"),
        ({"width": None}, "needs the columns"),
        ({"width": 0}, "has no size"),
        ({"boxes": listed(("a", 30, 30, 10, 10))}, "not corners"),
        ({"boxes": listed(("a", 0, 0, 900, 900))}, "not corners"),
        ({"boxes": listed(("a", 0.1, 0.1, 0.5, 1))}, "in shares of the image"),
        ({"boxes": listed((3, 0, 0, 9, 9))}, "is a name"),
        ({"frame": [5, 5]}, "outside the frame"),
    ],
)
def test_columns_in_another_convention_fail_the_reward(columns, message):
    columns = {"boxes": [], "width": 50, "height": 50} | columns
    with pytest.raises(InputError, match=message):
        iou_reward([answer(("a", 0, 0, 9, 9))], **{name: [value] for name, value in columns.items()})


def test_metrics_on_a_case_with_known_values():
    # Cats, by score: a hit, a miss, and a hit with an IoU of 0.72. The dog is not found, and there is no bird.
    cats = [Box("cat", 0, 0, 100, 100), Box("cat", 200, 0, 300, 100)]
    images = [
        Image(cats, [cats[0], Box("cat", 200, 0, 272, 100)], [0.9, 0.7]),
        Image([Box("dog", 0, 0, 50, 50)], [cats[0], Box("bird", 0, 0, 50, 50)], [0.8, 0.6]),
    ]
    both, one = (51 + 50 * 2 / 3) / 101, 51 / 101  # COCO reads precision at 101 levels of recall
    assert detection_metrics(images) == pytest.approx(
        {"precision": 2 / 4, "recall": 2 / 3, "mAP50": both / 2, "mAP50-95": (both + one) / 4}
    )
    assert detection_metrics([Image(cats, [], [])]) == {"recall": 0, "mAP50": 0, "mAP50-95": 0}
    assert detection_metrics([Image([], cats, [1, 1])]) == {"precision": 0}


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_pycocotools(seed):
    rng, truth = random.Random(seed), COCO()
    pairs = [(random_boxes(rng, 4), random_boxes(rng, 5)) for _ in range(30)]
    images = [Image(true, found, [rng.randrange(9) / 9 for _ in found]) for true, found in pairs]

    def entry(image, box):
        return {"image_id": image, "category_id": ord(box.label), "bbox": xywh(box), "area": 1, "iscrowd": 0}

    true = [entry(i, box) for i, image in enumerate(images) for box in image.true]
    found = [entry(i, box) | {"score": s} for i, im in enumerate(images) for box, s in zip(*im[1:], strict=True)]
    truth.dataset = {
        "images": [{"id": i} for i in range(30)],
        "categories": [{"id": ord(label)} for label in "ab"],
        "annotations": [box | {"id": i} for i, box in enumerate(true, 1)],
    }
    truth.createIndex()
    judge = COCOeval(truth, truth.loadRes(found), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    hits = sum((e["dtMatches"][0] > 0).sum() for e in judge.evalImgs if e and e["aRng"] == judge.params.areaRng[0])
    assert detection_metrics(images) == pytest.approx(
        {
            "precision": hits / len(found),
            "recall": hits / len(true),
            "mAP50": judge.stats[1],
            "mAP50-95": judge.stats[0],
        }
    )


def test_evaluate_reports_detection(model, tokenizer):
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=iou_reward)
    whole = Boxes(["cat"], frame=(1, 1), min_boxes=1, max_boxes=1)  # the only answer is the whole image
    tasks = [
        Task(
            "a",
            constraint,
            60,
            columns={"boxes": listed(("cat", 0, 0, x2, 50)), "width": 100, "height": 50, "frame": (1, 1)},
        )
        for constraint, x2 in ((whole, 100), (ThinkThenAnswer(whole), 25))
    ]
    found = evaluate(manager, tasks, 2)
    assert (found.reward, found.failed_rewards) == (pytest.approx(0.625), 0)
    assert found.detection == pytest.approx({"precision": 0.5, "recall": 0.5, "mAP50": 51 / 101, "mAP50-95": 51 / 101})
    found = evaluate(manager, [replace(tasks[1], columns=tasks[1].columns | {"frame": [2, 2]}), tasks[0]])
    assert (found.refused_prompts, found.reward, found.detection["recall"]) == (1, 1, 1)
    assert "its constraint's frame" in found.causes["0"]
    unframed = replace(tasks[0], columns={name: value for name, value in tasks[0].columns.items() if name != "frame"})
    assert manager.generate([unframed])[0][0].reward == 1


def test_the_frame_is_found_inside_other_constraints(model, tokenizer):
    manager = RolloutManager.from_pretrained(model, tokenizer=tokenizer, reward_funcs=iou_reward)
    whole = Boxes(["cat"], frame=(1, 1), min_boxes=1, max_boxes=1)
    columns = {"boxes": listed(("cat", 0, 0, 100, 50)), "width": 100, "height": 50}
    for constraint in (Sequence(["Boxes: ", whole]), Choice([whole, Sequence(["So: ", whole])])):
        found = evaluate(manager, [Task("a", constraint, 80, columns=columns)])
        assert (found.reward, found.detection["recall"]) == (1, 1)
    (group,) = manager.generate([Task("a", Choice([whole, "none"]), 80, columns=columns)], 32, seed=0)
    assert {t.reward for t in group if t.text != "none"} == {1}
    with pytest.raises(InputError, match="several frames"):
        manager.generate([Task("a", Choice([whole, Boxes(["dog"])]), 80, columns=columns)])


def test_only_the_last_fork_of_an_episode_is_its_answer(manager):
    columns = {"boxes": listed(("cat", 0, 0, 9, 9)), "width": 9, "height": 9}
    (result,) = manager.stream([Task("a", Boxes(["cat"], frame=(1, 1), min_boxes=1, max_boxes=1), 60, columns=columns)])
    detections = Detections(manager.vocabulary)
    detections.add(replace(result, group=[replace(result.group[0], text="a tool call"), *result.group]))
    assert detections.metrics()["recall"] == 1


def test_the_commands_ground_the_rows_of_a_csv_file(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("p.csv").write_text('prompt,width,height,boxes\na,64,48,"[{""label"": ""cat"", ""box"": [0, 0, 32, 48]}]"\n')
    Path("c.yaml").write_text(
        "constraint: {type: boxes, labels: [cat], min_boxes: 1}\nrewards: [rollout.grounding:iou_reward]\n"
        f"prompts: p.csv\nbudget: 80\ngroup_size: 4\noutput: run\nmodel: {model_folder}"
    )
    assert (main(["generate", "c.yaml"]), main(["report", "run"]), main(["evaluate", "c.yaml"])) == (0, 0, 0)
    assert "mAP50-95" in capsys.readouterr().out
    assert [0 <= t.reward <= 1 for t in read_run("run")] == [True] * 4


@pytest.mark.parametrize(("likelier", "expected"), [(0, 1), (1, 0.5)])
def test_the_likelier_box_is_ranked_first(manager, likelier, expected):
    (result,) = manager.stream([Task("a", Boxes(["cat"]), 9)], seed=0)
    text = answer(("cat", 0, 0, 9, 9), ("cat", 50, 50, 99, 99))
    ids = np.array([*manager.tokenizer.encode(text), 0])
    second = np.arange(len(ids)) > len(ids) // 2
    logprobs = np.where(second == likelier, -0.1, -3)
    t = replace(result.group[0], token_ids=ids, text=text, prompt_length=0, logprobs=logprobs, loss_mask=ids * 0 + 1)
    columns = {"boxes": listed(("cat", 0, 0, 9, 9)), "width": 1000, "height": 1000}
    detections = Detections(manager.vocabulary)
    detections.add(replace(result, task=replace(result.task, columns=columns), group=[t]))
    assert detections.metrics()["mAP50"] == pytest.approx(expected)
