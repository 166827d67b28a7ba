import gzip
import io
import json
import struct
import tarfile
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest
from vision import encoded, noise

from rollout import InputError, Task
from rollout.images import load_image
from rollout.images.decoding import MAX_FILE_BYTES
from rollout.task_files import BadRow, RowFormat, open_source, read_tasks

PNG = encoded(noise(12, 8))


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def zeros_zipped(mebibytes):
    return gzip.compress(bytes(2**20)) * mebibytes


def tar_of(files, **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def rows(path, template="Look."):
    return list(read_tasks(open_source(path), None, 8, RowFormat(template=template)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_and_loses_its_metadata(orientation):
    stored, exif = np.array(noise(6, 4)), PIL.Image.Exif()
    exif.update({0x0112: orientation, 0x013B: "private"})
    across = stored.swapaxes(0, 1)
    upright = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    upright += [across, across[:, ::-1], across[::-1, ::-1], across[::-1]]
    data = encoded(PIL.Image.fromarray(stored), exif=exif)
    for source in (data, PIL.Image.open(io.BytesIO(data))):
        image = load_image(source)
        assert np.array_equal(image.pil(), upright[orientation - 1])
        assert (image.original_size, b"private" in image.data) == (image.pil().size, False)


def test_only_a_file_that_holds_nothing_but_its_image_is_kept_as_it_is():
    noise(12, 8).save(file := io.BytesIO(), "JPEG")
    jpeg = file.getvalue()
    assert [load_image(data).data for data in (PNG, jpeg)] == [PNG, jpeg]
    for data in (PNG + b"private", jpeg + b"private", jpeg[:2] + b"\xff\xe9\x00\x09private" + jpeg[2:]):
        assert b"private" not in load_image(data).data


def test_a_mistyped_exif_tag_does_not_cost_the_image():
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert load_image(encoded(noise(16, 8), "JPEG", exif=exif)).size == (8, 16)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "shown"),
    [
        ("L", 70, "BMP", (70, 70, 70)),
        ("I;16", 0x4000, "PNG", (64, 64, 64)),
        ("I;16B", 0x4040, "TIFF", (64, 64, 64)),
        ("I;16", 0x4000, "PPM", (64, 64, 64)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "TIFF", (0, 255, 255)),
        ("RGB", (9, 8, 7), "GIF", (9, 8, 7)),
        ("1", 1, "PNG", (255, 255, 255)),
    ],
)
def test_any_mode_becomes_rgb(mode, colour, kind, shown):
    assert load_image(encoded(PIL.Image.new(mode, (3, 2), colour), kind)).pil().getpixel((0, 0)) == shown


def test_scaling_keeps_the_proportions_and_the_original_size():
    jpeg = encoded(noise(300, 200), "JPEG")
    assert load_image(jpeg, 300).data == jpeg
    small = load_image(jpeg, 60)
    assert (small.size, small.pil().size, small.original_size) == ((60, 40), (60, 40), (300, 200))
    assert (load_image(small, 30).size, load_image(small, 30).original_size) == ((30, 20), (300, 200))
    assert load_image(noise(500, 1), 10).size == (10, 1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PNG[:90], "truncated"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (claiming(8001, 8000), "64,000,000 pixels"),
        (claiming(2**20, 2**20), "64,000,000 pixels"),
        (zeros_zipped(5000), "64 MiB"),
        (gzip.compress(PNG)[:-20], "cannot be decoded"),
        ("HTTPS://127.0.0.1:9/a.png", "never fetched"),
        ({"bytes": None, "path": "hf://datasets/a/b/c.png"}, "never fetched"),
        ("missing.png", "no file at"),
        ("/dev/zero", "no file at"),
        (PIL.Image.new("I", (2, 2), 200), "no set value for white"),
        (encoded(PIL.Image.new("F", (2, 2), 0.8), "TIFF"), "no set value for white"),
        (7, "an image is a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        load_image(source)


@pytest.mark.parametrize(("name", "pack"), [("a.tar", bytes), ("A.TAR.GZ", gzip.compress), ("a.tgz", gzip.compress)])
def test_a_sample_keeps_its_files_by_key_and_a_bad_one_shifts_nothing(tmp_path, name, pack):
    files = {
        "./v1.0/a.JPG": PNG,
        "./v1.0/._a.JPG": b"what macOS adds",
        "./v1.0/a.txt": "\ufeffein Bär\r\n".encode(),
        "./v1.0/a.json": json.dumps({"boxes": [], "ID": 4, "budget": 5}).encode(),
        "README": b"no key",
        "b.json": b"{",
        "b.png": PNG,
        "c.txt": b"alone",
        "d.cls": b"3\n",
        "d.10.png": b"second",
        "d.2.png.gz": gzip.compress(b"first"),
        "d.depth.npy": b"unknown",
        "e.png.gz": zeros_zipped(65),
        "f.png": PNG,
        "f.jpg": PNG,
        "g.png": PNG,
        "g.question.txt": b"Why?",
    }
    (tmp_path / name).write_bytes(pack(tar_of(files)))
    a, b, c, d, e, f, g = rows(tmp_path / name)
    assert a == Task("Look.", None, 5, "v1.0/a", {"image": PNG, "caption": "ein Bär", "boxes": [], "json_ID": 4})
    assert (d.id, d.columns) == ("d", {"label": 3, "images": [b"first", b"second"]})
    assert (g.id, g.columns) == ("g", {"image": PNG, "question": "Why?"})
    for row, key, cause in ((b, "b", "its .json"), (c, "c", "no image"), (e, "e", "64 MiB"), (f, "f", "a second")):
        assert (type(row), row.task_id, cause in row.cause) == (BadRow, key, True)


def test_shards_are_found_by_folder_pattern_and_range(tmp_path):
    for number in (8, 9, 10):
        (tmp_path / f"s-{number:02}.tar").write_bytes(tar_of({f"{number}.png": PNG}))
    for name in ("", "s-*.tar", "s-{08..10}.tar"):
        assert [task.id for task in rows(tmp_path / name)] == ["8", "9", "10"]
    with pytest.raises(InputError, match=r"no shard at .*s-11"):
        rows(tmp_path / "s-{08..11}.tar")
    (tmp_path / "test-0.tar").touch()
    with pytest.raises(InputError, match="several series"):
        rows(tmp_path)


def header_of(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("big.png")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


TWO = tar_of({"a.png": PNG, "b.png": PNG})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TWO[:1024], "cut short"),
        (TWO[:1600], "cannot be read"),
        (TWO[:1024] + b"x" * 512 + TWO[1536:], "damaged"),
        (TWO + TWO, "joined by cat"),
        (gzip.compress(TWO)[:-8] + bytes(8), "CRC"),
        (b"id,prompt\n", "cannot be read"),
        (tar_of({"a.png": PNG, "b.png": PNG, "a.txt": b"late"}), "not neighbours"),
        (gzip.compress(header_of(2**40)) + zeros_zipped(2000), "unzips to more than"),
        (gzip.compress(header_of(2**29, tarfile.XHDTYPE)) + zeros_zipped(512), "has a header of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_would_lose_samples_or_never_end_is_refused(tmp_path, data, cause):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        rows(tmp_path / "a.tar")


def test_an_oversized_file_is_skipped(tmp_path):
    size = MAX_FILE_BYTES + 2**20
    (tmp_path / "a.tgz").write_bytes(gzip.compress(header_of(size)) + zeros_zipped(size >> 20) + gzip.compress(TWO))
    big, *rest = rows(tmp_path / "a.tgz")
    assert (big.task_id, "64 MiB" in big.cause, [task.id for task in rest]) == ("big", True, ["a", "b"])


@pytest.mark.parametrize("form", ["parquet", "saved", "folder"])
def test_an_image_column_stays_encoded_so_that_a_bad_cell_harms_no_other(tmp_path, form):
    cells = [{"bytes": b"corrupt", "path": None}, {"bytes": PNG, "path": None}]
    features = datasets.Features({"image": datasets.Image(), "more": datasets.List(datasets.Image())})
    data = datasets.Dataset.from_dict({"image": cells, "more": [cells] * 2}, features)
    data.save_to_disk(tmp_path) if form == "saved" else data.to_parquet(tmp_path / "train.parquet")
    found = rows(tmp_path / "train.parquet" if form == "parquet" else tmp_path)
    assert [task.columns for task in found] == [{"image": cell, "more": cells} for cell in cells]
