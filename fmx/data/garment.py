"""Framing a catalogue picture the way Fashion-MNIST was made: trimmed, fitted to 28 pixels, centred, light on black."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageStat

SIDE = 28
_WORKING_SIDE = 448
# No Fashion-MNIST image has both a median border and two corners this bright.
_LIGHT = 100
_NEARLY_WHITE = 215


def backdrop_for(cutout: Image.Image, usual: int) -> int:
    """Return the grey level to put behind an RGBA garment: a white one would vanish on white."""
    shade = ImageStat.Stat(cutout.convert("L"), cutout.getchannel("A"))
    return _LIGHT + 10 if shade.count[0] and shade.mean[0] > _NEARLY_WHITE else usual


def frame_garment(image: Image.Image) -> Image.Image | None:
    """Return the framed picture, or None if it is already square and on a dark background."""
    grey = image if image.mode == "L" else image.convert("L")
    right, bottom = grey.width - 1, grey.height - 1
    corners = [grey.getpixel(point) for point in ((0, 0), (right, 0), (0, bottom), (right, bottom))]
    dark_corners = sum(corner <= _LIGHT for corner in corners) > 2  # type: ignore[operator]
    if dark_corners and right == bottom:
        return None

    pixels = np.asarray(grey.reduce(max(1, max(grey.size) // _WORKING_SIDE)), dtype=np.int16)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = int(np.median(border))
    if background <= _LIGHT and right == bottom:
        return None

    ink = np.abs(pixels - background)
    border_noise = 4 * np.median(np.abs(border - background))
    garment = Image.fromarray(np.where(ink > border_noise, ink, 0).astype(np.uint8))
    mask = Image.fromarray((ink > max(border_noise, 0.04 * ink.max(), 3)).astype(np.uint8) * 255)
    if min(mask.size) >= 4 * SIDE:
        # Each pixel follows most of its neighbours: dust and JPEG ringing must not widen the box.
        mask = mask.filter(ImageFilter.BoxBlur(1)).point([0] * 128 + [255] * 128)
    garment = garment.crop(mask.getbbox())
    fitted_size = [max(1, round(side * SIDE / max(garment.size))) for side in garment.size]
    garment = ImageOps.autocontrast(garment.resize(fitted_size, Image.Resampling.LANCZOS))
    framed = Image.new("L", (SIDE, SIDE))
    framed.paste(garment, ((SIDE + 1 - garment.width) // 2, (SIDE + 1 - garment.height) // 2))  # as the data set rounds
    return framed.convert(image.mode)
