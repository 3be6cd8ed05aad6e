"""Decoding: any picture, as people save them, becomes an upright 8-bit image with no transparency."""

import contextlib
import io
import math
import os
import re
import struct
from collections.abc import Callable
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from fmx.core.errors import FmxError, ImageError, LimitError, first_line
from fmx.core.extras import install_line


class ArrayLike(Protocol):
    def __array__(self) -> np.ndarray: ...


Picture = str | os.PathLike[str] | bytes | bytearray | io.IOBase | Image.Image | ArrayLike

Background = Callable[[Image.Image], int]  # the grey level to put behind an RGBA picture

MAX_PIXELS = 256_000_000
MAX_SIDE = 65_535  # as in JPEG; every row costs memory, however thin the picture
# The first four need none of Pillow's rarer decoders, which take long to load. EPS would be handed to Ghostscript.
_FORMATS = ("PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
SUFFIXES = frozenset((
    ".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm",
    ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2",
))  # fmt: skip

# These decoders hold several copies of a picture, so each of its pixels counts as more than one against the limit.
_PIXEL_WEIGHTS = {"JPEG2000": 3, "WEBP": 2, "AVIF": 2, "HEIF": 2}
_STRIP_PIXELS = 2**18


def read_image(
    picture: Picture, mode: str | None, background: Background, min_side: int, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """Decode to `mode`: L, RGB, or None for whichever is nearer. It may be reduced, with no side under `min_side`."""
    try:
        if isinstance(picture, Image.Image):
            return _flatten(ImageOps.exif_transpose(picture), mode, background)
        if hasattr(picture, "__array__"):
            return _flatten(Image.fromarray(as_pixels(picture)), mode, background)
        with _as_file(picture) as file:
            image = _open(file)
            _check_size(image, max_pixels)
            if image.format == "JPEG":
                image.draft(None, (min_side, min_side))
            elif image.format == "JPEG2000" and min(image.size) >= 2 * min_side and _has_half_size(file):
                image.reduce = 1  # type: ignore[method-assign, assignment]
            _scale_transparent_colour(image)
            image.load()
            if image.info or image.format != "PNG":  # looking takes as long as decoding a thumbnail
                with contextlib.suppress(SyntaxError, ValueError, struct.error):  # damaged EXIF spoils no pixel
                    ImageOps.exif_transpose(image, in_place=True)
            return _flatten(image, mode, background)
    except FmxError:
        raise
    except Image.DecompressionBombError as error:
        if Image.MAX_IMAGE_PIXELS is not None and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
            raise LimitError("the picture is over PIL.Image.MAX_IMAGE_PIXELS; scale it down, or raise that") from error
        raise _too_large(max_pixels) from error
    except UnidentifiedImageError as error:
        raise ImageError("not a picture, or an empty or damaged one") from error
    except Exception as error:  # decoders raise many kinds of error on damaged files
        raise ImageError(f"cannot read the picture: {first_line(error)}") from error


def as_pixels(array: Any) -> np.ndarray:
    """Return an array or tensor as HxW, HxWx3 or HxWx4. Channels may also come first."""
    pixels = np.asarray(array)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and len(pixels) in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ImageError(f"a picture array must be uint8 HxW, HxWx3 or HxWx4, not {pixels.dtype} {pixels.shape}")
    return pixels


def _check_size(image: Image.Image, max_pixels: int) -> None:
    allowed = max_pixels // _PIXEL_WEIGHTS.get(image.format or "", 1)
    if math.prod(image.size) > allowed:
        raise _too_large(allowed)
    if max(image.size) > MAX_SIDE:
        raise LimitError(f"the picture has a side of more than {MAX_SIDE} pixels; scale it down")


def _too_large(max_pixels: int) -> LimitError:
    return LimitError(f"the picture has more than {max_pixels / 1e6:.3g} megapixels; scale it down")


def looks_like_image(path: str) -> bool:
    """Say whether a file found in a folder is meant as a picture: by its name, or else by its content."""
    if os.path.splitext(path)[1].lower() in SUFFIXES:
        return True
    try:
        with open(path, "rb") as file:
            _open(file)
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError | ImageError)
    return True


def _as_file(picture: Any) -> IO[bytes]:
    if isinstance(picture, bytes | bytearray):
        return io.BytesIO(picture)
    return io.BytesIO(picture.read()) if isinstance(picture, io.IOBase) else open(os.fspath(picture), "rb")


def _open(file: IO[bytes]) -> Image.Image:
    start = file.read(32)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):
        # Image.open would refuse a 200-megapixel phone's photo, although it is decoded at a fraction of that.
        return JpegImagePlugin.JpegImageFile(file)
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start:
        return _open_heif(file)
    return Image.open(file, formats=_FORMATS)


def _has_half_size(file: IO[bytes]) -> bool:
    """Say whether a JPEG 2000 file can be decoded at half its size, by the levels in its coding style marker."""
    file.seek(0)
    found = re.search(rb"(?s)\xff\x4f\xff\x51.*?\xff\x52.{7}(.)", file.read(2**16))
    return found is not None and found[1] != b"\0"


def _open_heif(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError as error:
        raise ImageError(f"HEIC needs an extra. Run: {install_line('heic')}") from error
    return HeifImageFile(file)


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a 16-bit colour PNG's samples to 8 bits, but leaves its transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if key is not None and image.format == "PNG" and image.tile[0].args == "RGB;16B":  # type: ignore[attr-defined]
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _flatten(image: Image.Image, mode: str | None, background: Background) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, (background(overlay),) * 3)
        image.paste(overlay, mask=overlay)
    elif image.mode == "LAB":
        image = image.convert("RGB")
    mode = mode or ("L" if image.mode in ("L", "1") else "RGB")
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey samples, which `convert` would clip. Working in strips keeps the float copies small."""
    rows = max(1, _STRIP_PIXELS // image.width)
    boxes = [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 65535.0
    else:  # 32-bit samples do not say what white is: take the smallest usual range that holds them
        top = max(np.nan_to_num(np.asarray(image.crop(box)), posinf=0).max() for box in boxes)
        white = next((float(limit) for limit in (1, 255, 65535) if top <= limit), float(top))
    result = Image.new("RGBA" if "transparency" in image.info else "L", image.size)
    for box in boxes:
        samples = np.asarray(image.crop(box))
        strip = Image.fromarray(np.nan_to_num(samples * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8))
        if "transparency" in image.info:
            strip.putalpha(Image.fromarray(samples != image.info["transparency"]).convert("L"))
        result.paste(strip.convert(result.mode), box)
    return result
