"""The one path from a picture to a model's input, for training, calibration, evaluation, inference and serving."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from fmx.core.card import Preprocessing
from fmx.data.garment import backdrop_for, frame_garment, has_plain_background
from fmx.data.images import MAX_PIXELS, Picture, read_image

_MAX_ENLARGED_ASPECT = 16
_LARGE_PIXELS = 500_000
_MIN_DECODED_SIDE = 320  # a garment may fill only part of the picture


class Fitted(NamedTuple):
    pixels: np.ndarray  # uint8 HxW or HxWx3: what the model sees
    reframed: bool
    is_scene: bool  # where a garment on a plain background was expected


def decode(picture: Picture, recipe: Preprocessing, max_pixels: int = MAX_PIXELS) -> Image.Image:
    # Decoding a JPEG at twice the final size leaves the antialiasing to the training filter.
    min_side = max(_MIN_DECODED_SIDE, int(2 * max(recipe.size) / recipe.crop))

    def background(cutout: Image.Image) -> int:
        return backdrop_for(cutout, recipe.background) if recipe.garment else recipe.background

    # A garment may differ from its background in colour alone.
    mode = None if recipe.garment else _mode(recipe)
    return read_image(picture, mode, background, min_side, max_pixels)


def fit(image: Image.Image, recipe: Preprocessing) -> Fitted:
    framed = frame_garment(image) if recipe.garment else None
    is_scene = framed is not None and not has_plain_background(image)
    image = framed or image
    if image.mode != _mode(recipe):
        image = image.convert(_mode(recipe))
    return Fitted(np.asarray(_resize_and_crop(image, recipe)), framed is not None, is_scene)


def prepare(picture: Picture, recipe: Preprocessing, max_pixels: int = MAX_PIXELS) -> Fitted:
    return fit(decode(picture, recipe, max_pixels), recipe)


def to_tensor(pixels: Sequence[np.ndarray], recipe: Preprocessing) -> np.ndarray:
    """Stack fitted pictures into a normalised float32 batch, in the model's channel order and layout."""
    batch = np.empty((len(pixels), recipe.channels, *recipe.size), np.float32)
    for slot, picture in zip(batch, pixels, strict=True):
        slot[...] = picture if picture.ndim == 2 else picture.transpose(2, 0, 1)
    if recipe.order == "bgr":
        batch = batch[:, ::-1].copy()
    batch /= 255
    if any(recipe.mean):
        batch -= np.array(recipe.mean, np.float32)[:, None, None]
    if any(value != 1 for value in recipe.std):
        batch /= np.array(recipe.std, np.float32)[:, None, None]
    return batch if recipe.layout == "nchw" else np.ascontiguousarray(batch.transpose(0, 2, 3, 1))


def _mode(recipe: Preprocessing) -> str:
    return "L" if recipe.channels == 1 else "RGB"


def _resize_and_crop(image: Image.Image, recipe: Preprocessing) -> Image.Image:
    """Resize and crop with the rounding of torchvision and timm, so that the pixels equal theirs."""
    height, width = recipe.size
    resample = Image.Resampling[recipe.filter.upper()]
    full_height, full_width = recipe.uncropped_size
    if recipe.resize == "short-side":
        if image.width * full_height <= image.height * full_width:
            full_height = full_width * image.height // image.width
        else:
            full_width = full_height * image.width // image.height
    whole = math.floor if recipe.crop_rounds_down else round
    left, top = whole((full_width - width) / 2), whole((full_height - height) / 2)
    box = (left, top, left + width, top + height)
    # A thin strip would be enlarged to gigabytes before its crop, and half of a video's frame be resized in vain.
    # Resizing the kept part alone can round a rare pixel the other way.
    if full_width * full_height > _MAX_ENLARGED_ASPECT * width * height or math.prod(image.size) > _LARGE_PIXELS:
        x, y = image.width / full_width, image.height / full_height
        return image.resize((width, height), resample, (left * x, top * y, box[2] * x, box[3] * y))
    resized = image.resize((full_width, full_height), resample)
    return resized if resized.size == (width, height) else resized.crop(box)
