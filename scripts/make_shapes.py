"""Writes a WebDataset shard of shapes on images of many sizes, each with a caption and its true boxes.

python scripts/make_shapes.py shapes.tar --count 16
"""

import argparse
import io
import json
import random
import tarfile
from typing import Any

from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle")
COLOURS = ("red", "green", "blue", "orange", "purple")


def draw_shapes(rng: random.Random) -> tuple[Image.Image, str, list[dict[str, Any]]]:
    """One to three shapes, each in a column of its own."""
    width, height, count = rng.randrange(240, 801), rng.randrange(240, 801), rng.randint(1, 3)
    image, column = Image.new("RGB", (width, height), "white"), width // count
    canvas, names, boxes = ImageDraw.Draw(image), [], []
    for index in range(count):
        label, colour = rng.choice(SHAPES), rng.choice(COLOURS)
        side = int(min(column, height) * rng.uniform(0.4, 0.9))
        x, y = index * column + rng.randrange(column - side), rng.randrange(height - side)
        right, bottom = x + side - 1, y + side - 1  # Pillow includes the far corner
        if label == "triangle":
            canvas.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], colour)
        else:
            (canvas.ellipse if label == "circle" else canvas.rectangle)((x, y, right, bottom), colour)
        names.append(f"one {colour} {label}")
        boxes.append({"label": label, "box": [x, y, x + side, y + side]})
    return image, ", ".join(names), boxes


def write_shard(path: str, count: int, seed: int = 0) -> None:
    rng = random.Random(seed)
    with tarfile.open(path, "x:gz" if path.endswith("gz") else "x") as tar:
        for number in range(count):
            image, caption, boxes = draw_shapes(rng)
            image.save(png := io.BytesIO(), "PNG")
            files = {"png": png.getvalue(), "txt": caption.encode(), "json": json.dumps({"boxes": boxes}).encode()}
            for ending, data in files.items():
                member = tarfile.TarInfo(f"shapes-{seed}-{number:06}.{ending}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a new .tar or .tar.gz file")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    write_shard(**vars(parser.parse_args()))
