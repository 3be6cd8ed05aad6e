"""Decoding: any picture, as people save them, becomes an upright 8-bit image with no transparency."""

import contextlib
import io
import math
import os
import struct
import warnings
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fmx.core.errors import FmxError, ImageError, LimitError, first_line

Picture = str | os.PathLike[str] | bytes | bytearray | io.IOBase | Image.Image | np.ndarray

Background = Callable[[Image.Image], int]  # the grey level to put behind an RGBA picture

MAX_PIXELS = 256_000_000
MAX_SIDE = 65_535  # as in JPEG; every row costs memory, however thin the picture
# EPS is left out because Pillow hands it to Ghostscript.
_COMMON_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM")
_OTHER_FORMATS = ("WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000")
SUFFIXES = frozenset((
    ".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm",
    ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2",
))  # fmt: skip

# Pillow's own limit is below what a 200-megapixel phone produces.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "(Corrupt EXIF|Truncated File Read|Possibly corrupt EXIF)", module="PIL")
Image.preinit()


def read_image(
    picture: Picture, mode: str, background: Background, min_side: int, max_pixels: int = MAX_PIXELS
) -> Image.Image:
    """Decode to `mode` (L or RGB). A JPEG may come back reduced, but with no side under `min_side`."""
    too_large = f"the picture has more than {max_pixels / 1e6:g} megapixels; scale it down"
    try:
        if isinstance(picture, np.ndarray):
            return _flatten(_from_array(picture), mode, background)
        if isinstance(picture, Image.Image):
            return _flatten(ImageOps.exif_transpose(picture), mode, background)
        with _as_file(picture) as file:
            image = _open(file)
            if math.prod(image.size) > max_pixels:
                raise LimitError(too_large)
            if max(image.size) > MAX_SIDE:
                raise LimitError(f"the picture has a side of more than {MAX_SIDE} pixels; scale it down")
            if image.format in ("JPEG", "MPO"):
                image.draft(None, (min_side, min_side))
            _scale_transparent_colour(image)
            image.load()
            with contextlib.suppress(SyntaxError, ValueError, struct.error):  # damaged EXIF spoils no pixel
                ImageOps.exif_transpose(image, in_place=True)
            return _flatten(image, mode, background)
    except FmxError:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(too_large) from error
    except UnidentifiedImageError as error:
        raise ImageError("not a picture, or an empty or damaged one") from error
    except Exception as error:  # decoders raise many kinds of error on damaged files
        raise ImageError(f"cannot read the picture: {first_line(error)}") from error


def looks_like_image(path: str) -> bool:
    """Say whether a file found in a folder is meant as a picture: by its name, or else by its content."""
    if os.path.splitext(path)[1].lower() in SUFFIXES:
        return True
    try:
        with open(path, "rb") as file:
            _open(file)
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def _as_file(picture: Any) -> IO[bytes]:
    if isinstance(picture, bytes | bytearray):
        return io.BytesIO(picture)
    return io.BytesIO(picture.read()) if isinstance(picture, io.IOBase) else open(os.fspath(picture), "rb")


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        # Loading the other decoders would add a third to the time of a one-picture run.
        import pillow_heif

        Image.init()
        pillow_heif.register_heif_opener()
        return Image.open(file, formats=_OTHER_FORMATS)


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ImageError(f"a picture array must be uint8 HxW, HxWx3 or HxWx4, not {pixels.dtype} {pixels.shape}")
    return Image.fromarray(pixels)


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's samples to 8 bits, but can leave its transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if key is None or image.format != "PNG":
        return
    raw_mode = image.tile[0].args  # type: ignore[attr-defined]
    if raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif raw_mode in ("L;2", "L;4"):
        step = 85 if raw_mode == "L;2" else 17
        if key < step:  # recent versions have scaled it already
            image.info["transparency"] = key * step


def _flatten(image: Image.Image, mode: str, background: Background) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        overlay = image.convert("RGBA")
        image = Image.new("RGB", image.size, (background(overlay),) * 3)
        image.paste(overlay, mask=overlay)
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey samples, which `convert` would clip."""
    samples = np.asarray(image)
    top = np.nanmax(samples)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 65535.0
    else:  # 32-bit samples do not say what white is: take the smallest usual range that holds them
        white = next((float(limit) for limit in (1, 255, 65535) if top <= limit), float(top))
    scaled = np.nan_to_num(samples * np.float32(255 / white)).clip(0, 255).round()
    grey = Image.fromarray(scaled.astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]).convert("L"))
    return grey
