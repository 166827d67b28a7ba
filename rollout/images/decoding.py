"""Reads an image from whatever holds it, within limits, and never from the network."""

from __future__ import annotations

import base64
import gzip
import hashlib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_FILE_BYTES, MAX_PIXELS = 64 * 2**20, 64_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # for some others, Pillow runs a program

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ENDS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}
_HARMLESS = {"dpi", "jfif", "jfif_version", "jfif_unit", "jfif_density", "progressive", "progression"}


@dataclass(frozen=True)
class Image:
    """An upright RGB image, as a PNG or JPEG file without metadata."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height
    original_size: tuple[int, int]  # upright, before it was scaled down
    source: str  # a digest of what it was made from

    def pil(self) -> Picture:
        import PIL.Image

        return PIL.Image.open(io.BytesIO(self.data), formats=("PNG", "JPEG")).convert("RGB")


def load_image(source: Any, longest_side: int | None = None, folder: str | Path = "") -> Image:
    """From a path, a file's bytes (gzipped too), a data URL, a PIL image or a cell of a `datasets` image column.

    A larger image is scaled down to `longest_side`. A relative path starts at `folder`.
    """
    if isinstance(source, Image) and max(source.size) <= (longest_side or MAX_PIXELS):
        return source
    try:
        return _decode(source, longest_side, folder)
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"it cannot be decoded: {type(error).__name__}: {error}") from None


def read_bytes(source: Any, folder: str | Path = "") -> bytes:
    """The image's file, unzipped."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and (start := _DATA_URL.match(source)):
        source = base64.b64decode(source[start.end() :])
    elif isinstance(source, str) and _URL.match(source):
        raise InputError("URLs are never fetched; download the image, and give its path or its bytes")
    elif isinstance(source, str | os.PathLike):
        path = Path(folder, os.path.expanduser(source))
        if not os.path.isfile(path):
            raise InputError(f"there is no file at {str(path)!r:.200}")
        with path.open("rb") as file:
            source = file.read(min(path.stat().st_size, MAX_FILE_BYTES + 1))
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"an image is a path, a file's bytes, a data URL or a PIL image, not {source!r:.80}")
    return unzipped(bytes(source))


def unzipped(data: bytes) -> bytes:
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_FILE_BYTES:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def thumbnail(image: Image, side: int) -> bytes:
    picture, file = image.pil(), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(file, "JPEG")
    return file.getvalue()


def data_url(data: bytes) -> str:
    """Of a PNG or a JPEG file."""
    return f"data:image/{'png' if data[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(data).decode()}"


def file_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _decode(source: Any, longest_side: int | None, folder: str | Path) -> Image:
    import PIL.Image

    data, earlier = b"", source if isinstance(source, Image) else None
    try:
        if not isinstance(picture := source, PIL.Image.Image):
            data = earlier.data if earlier else read_bytes(source, folder)
            picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)  # it reads only the header
    except PIL.UnidentifiedImageError:
        raise InputError(f"it is not an image in one of the formats {', '.join(FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise InputError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise InputError(f"it is {picture.width} by {picture.height}, and the limit is {MAX_PIXELS:,} pixels")
    picture.load()
    kept = data if _is_bare(picture, data) else b""
    picture = _upright_rgb(picture)
    original = picture.size
    if longest_side and max(original) > longest_side:
        width, height = (max(round(side * longest_side / max(original)), 1) for side in original)
        picture, kept = picture.resize((width, height), PIL.Image.Resampling.LANCZOS), b""
    if not kept:
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        kept = file.getvalue()
    if earlier:
        return Image(kept, picture.size, earlier.original_size, earlier.source)
    return Image(kept, picture.size, original, file_digest(data or kept))


def _is_bare(picture: Picture, data: bytes) -> bool:
    """Whether the file is an RGB PNG or JPEG with nothing else in it or after it."""
    segments = {name for name, _ in getattr(picture, "applist", ())} - {"APP0"}
    extras = any([segments, getattr(picture, "private_chunks", ()), picture.info.keys() - _HARMLESS])
    return picture.format in _ENDS and data.endswith(_ENDS[picture.format]) and picture.mode == "RGB" and not extras


def _upright_rgb(picture: Picture) -> Picture:
    """A copy without metadata. Pillow writes the other EXIF tags back as it rotates, and fails at a mistyped one."""
    from PIL import ExifTags, ImageOps

    copy, tag = _rgb(picture), ExifTags.Base.Orientation
    copy.info.clear()
    copy.getexif()[tag] = picture.getexif().get(tag, 1)
    ImageOps.exif_transpose(copy, in_place=True)
    return copy


def _rgb(picture: Picture) -> Picture:
    """`convert` alone would clip 16-bit greys to white, and show whatever colour lies under transparency."""
    import PIL.Image

    # Pillow opens a 16-bit PGM file in mode I, scaled to the full 16 bits.
    if picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM"):
        picture = picture.convert("I").point(lambda value: value / 256)
    elif picture.mode in ("I", "F"):
        raise InputError(f"its pixels (mode {picture.mode}) have no set value for white; scale them to 8 or 16 bits")
    elif picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
