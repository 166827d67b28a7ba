"""Valid box lists a second on generated shapes, beside transformers' `generate` with the same masks.

python scripts/bench_images.py --prompts 8 --group-size 8
"""

import argparse
import random
import time

import torch
from make_shapes import SHAPES, draw_shapes

from rollout import Boxes, ReachabilityLogitsProcessor, RolloutManager, Task

MODEL, BUDGET = "HuggingFaceTB/SmolVLM-256M-Instruct", 96
OPTIONS = {"do_image_splitting": False, "size": {"longest_edge": 512}}
CONTENT = [{"type": "image"}, {"type": "text", "text": "Give the box of each shape as JSON."}]


def main(prompts: int, group_size: int, dtype: str) -> None:
    rng, boxes = random.Random(0), Boxes(SHAPES, min_boxes=1, max_boxes=3)
    pictures, messages = [draw_shapes(rng)[0] for _ in range(prompts)], [{"role": "user", "content": CONTENT}]
    manager = RolloutManager.from_pretrained(MODEL, dtype=dtype, processor_kwargs=OPTIONS)
    model, processor = manager.backend.model, manager.processor

    def ours() -> None:
        manager.generate([Task(messages, boxes, BUDGET, columns={"image": p}) for p in pictures], group_size, seed=0)

    def theirs() -> None:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        for picture in pictures:
            inputs = processor(text=[text], images=[[picture]], return_tensors="pt", **OPTIONS).to(model.device)
            masks = [ReachabilityLogitsProcessor(manager.tokenizer, boxes, BUDGET, model=model)]
            sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": group_size}
            model.generate(**inputs, **sampling, max_new_tokens=BUDGET, logits_processor=masks)

    torch.manual_seed(0)
    manager.generate([Task("Warm up.", boxes, BUDGET)])
    for name, run in (("reach-rollout", ours), ("transformers", theirs)):
        started = time.perf_counter()
        run()
        print(f"{name:<14} {prompts * group_size / (time.perf_counter() - started):.2f} valid/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--dtype", default="bfloat16")
    main(**vars(parser.parse_args()))
