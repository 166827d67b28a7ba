"""Tiny vision-language models, and an oracle that gives a whole prompt to the stock processor and model."""

import io
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch
import transformers
from support import plain_logprobs, tiny_tokenizer

from rollout import Regex, Task

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = Regex("[a-z]{3,8}( [0-9])?")


def tiny_processor(kind="idefics3"):
    tokenizer, grid = tiny_tokenizer(), [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    names = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *grid]
    tokenizer.add_tokens(names, special_tokens=True)
    if kind in ("idefics3", "smolvlm"):
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(**sizes)
        return transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    images = transformers.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=[[32, 64], [64, 32]])
    return transformers.LlavaNextProcessor(images, tokenizer, chat_template=TEMPLATE, **options)


def tiny_vlm(processor, kind="idefics3", language="llama", seed=0, **settings):
    shared = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    shared["initializer_range"] = 0.15
    text = {"model_type": language, "vocab_size": 384, "num_key_value_heads": 2, "head_dim": 64}
    text |= {"max_position_embeddings": 1024, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    vision = shared | {"image_size": 32, "patch_size": 8}
    own = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 0}
    if kind.startswith("llava"):
        own = {"image_token_index": processor.image_token_id, "image_grid_pinpoints": [[32, 64], [64, 32]]}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, text_config=shared | text | settings, vision_config=vision, **own)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(*parts):
    listed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": listed}]


# The first two have the same tokens, and the third shares its first image with the first.
IMAGE_TASKS = [
    Task(chat(noise(40, 40), "the answer is"), WORDS, 12),
    Task(chat(noise(40, 40, 1), "the answer is"), WORDS, 12),
    Task(chat(noise(40, 40), "yes", noise(90, 20), "no"), WORDS, 12),
    Task(chat("name", noise(17, 70)), None, 6),
    Task(chat("no image"), WORDS, 12),
]


def assert_plain(model, processor, messages, t, atol=1e-4, at=slice(None), **options):
    """The tokens and the logprobs are those of the stock processor and one plain forward pass."""
    pictures = [part["image"] for m in messages for part in m["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt", **options)
    assert inputs.pop("input_ids")[0].tolist() == t.token_ids[: t.prompt_length].tolist()
    del inputs["attention_mask"]

    class Shown(SimpleNamespace):
        def __call__(self, ids, **more):
            return model(input_ids=ids, **inputs, **more)

    shown = Shown(device=model.device, config=model.config, generation_config=model.generation_config)
    np.testing.assert_allclose(t.logprobs[at], plain_logprobs(shown, processor.tokenizer, t)[at], atol=atol)
