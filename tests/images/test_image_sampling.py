import copy
import gzip
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig
from vision import IMAGE_TASKS, WORDS, assert_plain, chat, encoded, noise, tiny_processor, tiny_vlm

from rollout import (
    Agent,
    Choice,
    Environment,
    InputError,
    ModelError,
    Regex,
    RolloutManager,
    Task,
    TrajectoryTrie,
    Vocabulary,
)
from rollout.backends.embedded.runners import PlainRunner, TreeRunner
from rollout.constraints import Sequence
from rollout.images import IMAGE_MODEL_TYPES
from rollout.images.decoding import data_url
from rollout.prompts import encode_prompt
from rollout.types import Sampling
from trainer_hooks import policy_logprobs

WINDOW = {"sliding_window": 6}
KINDS = [
    *((kind, "llama", {}, TreeRunner) for kind in IMAGE_MODEL_TYPES),
    ("llava", "mistral", WINDOW, TreeRunner),
    ("llava_next", "qwen2", {}, TreeRunner),
    ("idefics3", "qwen3", {}, TreeRunner),
    ("llava", "olmo", {}, PlainRunner),
    ("llava", "gemma2", {}, PlainRunner),  # whose soft cap LLaVA does not apply
]


def flat(groups):
    return [t for group in groups for t in group]


def count_encodings(model):
    calls = []
    return calls, model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))


@pytest.mark.parametrize(("kind", "language", "settings", "runner"), KINDS, ids=str)
def test_a_batch_of_mixed_images_has_the_logprobs_of_plain_forward_passes(kind, language, settings, runner):
    processor = tiny_processor(kind)
    model = tiny_vlm(processor, kind, language, **settings)
    manager = RolloutManager.from_pretrained(model, processor=processor, max_step_tokens=23)  # which cuts images
    assert type(manager.backend.runner) is runner
    groups = manager.generate(IMAGE_TASKS, 2, seed=0)
    for task, group in zip(IMAGE_TASKS, groups, strict=True):
        for t in group:
            assert_plain(model, processor, task.prompt, t)
    for packed in (None, False):
        for t, found in zip(flat(groups), policy_logprobs(model, processor, flat(groups), packed=packed), strict=True):
            np.testing.assert_allclose(found.detach(), t.logprobs, atol=1e-4)


def test_an_image_is_encoded_once_however_its_group_is_split(vlm, processor):
    manager = RolloutManager.from_pretrained(vlm, processor=processor, max_samples=3, max_step_tokens=7)
    calls, hook = count_encodings(vlm)
    with hook:
        group = manager.generate(IMAGE_TASKS[:1], 8, seed=0)[0]
        assert len(calls) == 1
        policy_logprobs(vlm, processor, group)
        assert len(calls) == 2


def test_equal_tokens_with_other_images_share_no_state_and_no_seed(seeing, vlm, processor):
    tasks = [replace(task, constraint=None, budget=4) for task in IMAGE_TASKS[:2]]
    first, second = (seeing.preparer.prepare([task], 1, 0, Sampling()).__next__().request for task in tasks)
    assert first.prompt.tolist() == second.prompt.tolist()
    assert first.seeds != second.seeds
    with seeing.background() as loop:  # the first one's state is kept for later prompts
        samples = [loop.submit(replace(r, seeds=(1,), continues=True)).result()[0] for r in (first, second, first)]
    assert samples[0].logprobs != pytest.approx(samples[1].logprobs, abs=1e-3)
    assert samples[0].logprobs == pytest.approx(samples[2].logprobs, abs=1e-4)


def test_an_update_in_mid_trajectory_encodes_the_image_again(processor):
    old, new, task = tiny_vlm(processor), tiny_vlm(processor, seed=1), IMAGE_TASKS[2]
    manager = RolloutManager.from_pretrained(copy.deepcopy(old), processor=processor)
    ((result, request),) = manager.preparer.prepare([replace(task, constraint=Regex("[a-z]{9}"))], 3, 0, Sampling())
    waiting = [request]
    with manager.backend.session(snapshot=True) as session:
        for _ in range(2):
            session.step(lambda: waiting.pop() if waiting else None)
        session.interrupt()
        manager.backend.update_weights(new.state_dict(), 1)
        while not (finished := session.step(lambda: None)):
            pass
    for t in manager.score(result, *finished[0]).result():
        assert set(t.versions) == {-1, 0, 1}
        for version, model in enumerate((old, new)):
            assert_plain(model, processor, task.prompt, t, at=t.versions == version)


def test_the_trie_keeps_images_apart_and_gives_the_tokens_back(seeing, processor):
    tasks = [replace(task, constraint=Choice(["yes"])) for task in IMAGE_TASKS[:2]]
    (first, twin), (second, _) = seeing.generate(tasks, 2, seed=0, top_k=1)
    trie, before = seeing.trie, first.token_ids.tolist().index(processor.image_token_id)
    assert first.token_ids[:-1].tolist() == second.token_ids[:-1].tolist()  # there are two end tokens
    assert trie.stats().tokens == 2 * len(first.token_ids) - before
    assert trie.get(second.key).token_ids.tolist() == second.token_ids.tolist()
    assert trie.match(first.token_ids, first.images).key in (first.key, twin.key)
    assert trie.match(first.token_ids, first.images).length == len(first.token_ids)
    assert trie.match(first.token_ids).length == before
    found = trie.lookup(processor.tokenizer.decode(first.token_ids))
    assert (found.matched, found.token_ids.tolist(), found.loss_mask.any()) == (before, first.token_ids.tolist(), False)
    assert "with an image" in trie.dump(processor.tokenizer.decode)
    assert [result.group[0].images for result in seeing.recorded()] == [first.images, second.images]


def test_images_count_towards_the_cap_of_the_trie(vlm, processor):
    manager = RolloutManager.from_pretrained(vlm, processor=processor, trie=TrajectoryTrie(max_tokens=1000))
    manager.generate([Task(chat(noise(100, 100, seed)), WORDS, 6) for seed in range(4)])
    assert manager.trie.stats().evicted == 2


def test_image_tokens_are_never_sampled_and_text_that_spells_one_stays_text(seeing, vlm, processor):
    tokenizer, tokens = processor.tokenizer, list(seeing.vocabulary.image_tokens.values())
    assert len(tokens) == 39
    spelt = "a<image>b<global-img>"
    for constraint in (None, Regex("(?s).*"), Choice(["<image>"]), Sequence(["<row_1_col_1>", "<image>"])):
        for prompt in (chat(spelt, noise(20, 20), spelt), chat(spelt), spelt):
            (t,) = seeing.generate([Task(prompt, constraint, 30)])[0]
            assert not np.isin(t.completion_ids, tokens).any()
            assert spelt in tokenizer.decode(t.token_ids)
            assert (t.token_ids == processor.image_token_id).sum() == sum(image.count for image in t.images)
        assert not t.constraint.compile(seeing.vocabulary).start(30).allowed()[tokens].any()
    with pytest.raises(InputError, match="0 images, but its tokens have 1 <image>"):
        seeing.generate([Task([5, processor.image_token_id])])
    assert Vocabulary.from_tokenizer(tokenizer).spelling(processor.image_token_id) == b""


def test_every_way_to_give_an_image_gives_the_same_prompt(vlm, processor, tmp_path):
    picture = noise(30, 50)
    png = encoded(picture)
    (tmp_path / "a.png").write_bytes(png)
    manager = RolloutManager.from_pretrained(vlm, processor=processor, image_folder=tmp_path)
    parts = [
        {"type": "image", "path": "a.png"},
        {"type": "image", "image": tmp_path / "a.png"},
        {"type": "image", "image": gzip.compress(png)},
        {"type": "image", "base64": data_url(png).partition(",")[2]},
        {"type": "image_url", "image_url": {"url": data_url(png)}},
    ]
    asked = {"type": "text", "text": "name"}
    tasks = [Task([{"role": "user", "content": [part, asked]}]) for part in parts] + [
        Task(chat(picture, "name")),
        Task([{"role": "user", "content": [parts[0], asked]}], columns={"image": png}),
        Task("name", columns={"Image": {"bytes": png, "path": "elsewhere.png"}}),
        Task([{"role": "user", "content": "name"}], columns={"images": ["a.png"], "image": None}),
        Task([{"role": "user", "content": [{"type": "image"}, asked]}], columns={"image": picture}),
    ]
    found = flat(manager.generate([replace(task, budget=1) for task in tasks]))
    assert len({(t.prompt_length, t.images[0].digest, len(t.images)) for t in found}) == 1


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Task(chat(noise(9, 9), b"no image")), "image 2: it is not an image"),
        (Task("a", columns={"image": "http://127.0.0.1:9/a.png"}), "never fetched"),
        (Task("a", columns={"jpg": {"bytes": b"a", "path": None}}), "would not see its 'jpg'"),
        (Task("a", columns={"frames": [noise(9, 9)]}), "would not see its 'frames'"),
        (Task(chat(noise(9, 9), "And this?"), columns={"image": noise(9, 9, 1)}), "not see the image in its column"),
        (Task(chat(None)), "1 image parts of its messages name no image, and its columns hold 0"),
        (Task("a", columns={"image": b"a", "images": [b"b"]}), "two image columns"),
        (Task("a", columns={"images": [b"a"] * 257}), "the limit is 256"),
        (Task([5], columns={"image": noise(9, 9)}), "a prompt with images is a string"),
        (Task([{"role": "user", "content": [{"type": "video", "video": "a"}]}]), "a text or an image"),
    ],
)
def test_a_bad_task_is_refused_alone(seeing, task, cause):
    bad, good = sorted(seeing.stream([task, IMAGE_TASKS[0]]), key=lambda result: result.index)
    assert cause in str(bad.error)
    assert good.group


def test_what_cannot_carry_images_refuses_them(seeing, manager, vlm, processor, tmp_path):
    for task in (IMAGE_TASKS[0], Task("a", columns={"image": encoded(noise(9, 9))})):
        with pytest.raises(InputError, match="needs a model of one of the types"):
            manager.generate([task])
    assert manager.generate([Task("a", None, 2, columns={"image": "debian:12"})])
    (result,) = Agent(seeing, Environment).stream(IMAGE_TASKS[:1])
    assert "cannot hold images" in str(result.error)
    with pytest.raises(InputError, match="do not take images"):
        encode_prompt(IMAGE_TASKS[0], processor.tokenizer, 384, {})
    with pytest.raises(InputError, match="no option 'do_image_spliting'"):
        RolloutManager.from_pretrained(vlm, processor=processor, processor_kwargs={"do_image_spliting": False})
    AutoConfig.for_model("qwen2_vl").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="not qwen2_vl"):
        RolloutManager.from_pretrained(tmp_path)


def test_gradients_are_those_of_a_plain_forward_pass(processor):
    model, task = tiny_vlm(processor), IMAGE_TASKS[2]
    options = {"do_image_splitting": False}
    manager = RolloutManager.from_pretrained(model, processor=processor, processor_kwargs=options)
    (group,) = manager.generate([task], 2, seed=0)
    weight = model.model.vision_model.embeddings.patch_embedding.weight
    model.train().gradient_checkpointing_enable()
    (found,) = torch.autograd.grad(torch.cat(policy_logprobs(model, processor, group)).sum(), weight)
    pixels = processor.image_processor(
        [[shown.image.pil() for shown in group[0].images]], return_tensors="pt", **options
    )
    total = 0
    for t in group:
        logits = model(input_ids=torch.tensor(t.token_ids)[None], **pixels).logits[0]
        cursor = t.constraint.compile(manager.vocabulary).start(t.budget)
        for at, token in enumerate(t.completion_ids, t.prompt_length):
            total += logits[at - 1].masked_fill(~torch.tensor(cursor.allowed()), -torch.inf).log_softmax(-1)[token]
            cursor.advance(token)
    assert found.abs().max() > 1e-3
    torch.testing.assert_close(found, torch.autograd.grad(total, weight)[0], atol=1e-4, rtol=1e-3)


def test_adapters_in_the_vision_tower_are_sampled_with_and_trained(processor):
    model = get_peft_model(tiny_vlm(processor), LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    (group,) = RolloutManager.from_pretrained(model, processor=processor).generate(IMAGE_TASKS[:1], 2, seed=0)
    assert_plain(model, processor, IMAGE_TASKS[0].prompt, group[0])
    torch.cat(policy_logprobs(model, processor, group)).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_a_trainer_needs_the_same_pixels(vlm_folder):
    manager = RolloutManager.from_pretrained(vlm_folder)
    model, ((t,),) = manager.backend.model, manager.generate(IMAGE_TASKS[:1])
    np.testing.assert_allclose(policy_logprobs(model, manager.tokenizer, [t])[0].detach(), t.logprobs, atol=1e-4)
    with pytest.raises(InputError, match="lost its images"):
        policy_logprobs(model, manager.processor, [replace(t, images=())])
    manager.processor.image_processor.image_mean = (0.4, 0.5, 0.5)
    with pytest.raises(ModelError, match="does not give the pixels"):
        policy_logprobs(model, manager.processor, [t])
