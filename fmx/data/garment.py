"""Framing a catalogue picture the way Fashion-MNIST was made: trimmed, fitted to 28 pixels, centred, light on black."""

from functools import reduce

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageStat

SIDE = 28
_WORKING_SIDE = 224
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# In all 70,000 Fashion-MNIST images, two corners are this dark and the garment spans this much of one side.
_DARK_CORNER, _LEAST_SPAN = 12, 25 / 28
_FAINT = 10
_NOT_FAINT = bytes(level > _FAINT for level in range(256))
_NEARLY_WHITE, _BEHIND_WHITE = 215, 110
# These three were tuned on the bundled sample, blended and pasted onto plain colours.
_SAME_COLOUR = 24  # the largest difference in a channel
_STRAY_SHARE = 0.04  # of a garment's pixels, that may lie on the other side of its background's brightness
_FRAME_SHARE = 0.9  # of an outline, that must be one colour to make it a second background
_PLAIN_SHARE = 0.7  # of an outline, in a catalogue picture whose garment touches the edges


def backdrop_for(cutout: Image.Image, usual: int) -> int:
    """Return the grey level to put behind an RGBA garment: a white one would vanish on white."""
    shade = ImageStat.Stat(cutout.convert("L"), cutout.getchannel("A"))
    return _BEHIND_WHITE if shade.count[0] and shade.mean[0] > _NEARLY_WHITE else usual


def frame_garment(image: Image.Image) -> Image.Image | None:
    """Return the framed picture in grey, or None if it is framed that way already."""
    if max(image.size) >= 2 * _WORKING_SIDE:
        image = image.reduce(max(image.size) // _WORKING_SIDE)
    if _is_framed(image):
        return None
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32)
    pixels, background, mask = _cut_out(pixels)
    if _has_plain_outline(pixels):  # what was trimmed was a frame or bars, around the real background
        inner = _cut_out(pixels[1:-1, 1:-1])
        if 0.02 < inner[2].sum() / mask.size < _FRAME_SHARE:
            pixels, background, mask = inner
    garment = Image.fromarray(_ink(pixels, background, mask).round().astype(np.uint8))
    fitted_size = [max(1, round(side * SIDE / max(garment.size))) for side in garment.size]
    garment = garment.resize(fitted_size, Image.Resampling.LANCZOS)
    framed = Image.new("L", (SIDE, SIDE))
    framed.paste(garment, ((SIDE + 1 - garment.width) // 2, (SIDE + 1 - garment.height) // 2))  # as the data set rounds
    return ImageOps.autocontrast(framed)


def has_plain_background(image: Image.Image) -> bool:
    """Framed, a photo of a scene looks much like a bag, so only the picture as it came can show that it is none."""
    pixels = np.asarray(image.resize((2 * SIDE, 2 * SIDE), Image.Resampling.BOX).convert("RGB"), dtype=np.float32)
    outline, corners = _outline(pixels), _corners(pixels)
    is_mostly_one_colour = (_distance(outline, np.median(outline, axis=0)) <= _FAINT).mean() >= _PLAIN_SHARE
    return bool(is_mostly_one_colour or max((_distance(corners, each) <= 3).sum() for each in corners) > 2)


def _is_framed(image: Image.Image) -> bool:
    """Every thumbnail comes through here, and bytes take a fraction of the time that Pillow's own calls do."""
    side = image.width
    if side != image.height:
        return False
    content, depth = image.tobytes(), len(image.mode)
    corners = (depth * place for place in (0, side - 1, side * side - side, side * side - 1))
    levels = sorted([max(content[start : start + depth]) for start in corners])
    grey = content if image.mode == "L" else image.convert("L").tobytes()
    if levels[1] > _DARK_CORNER or 0 not in grey:
        return False
    box = Image.frombytes("L", image.size, grey.translate(_NOT_FAINT)).getbbox()
    if box and side > SIDE and _has_plain_outline(np.asarray(image.crop(box).convert("RGB"), dtype=np.float32)):
        return False  # a black frame around another background
    return box is None or max(box[2] - box[0], box[3] - box[1]) >= _LEAST_SPAN * side


def _outline(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _corners(pixels: np.ndarray) -> np.ndarray:
    return pixels[[0, 0, -1, -1], [0, -1, 0, -1]]


def _distance(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Channel by channel, since NumPy is slow along so short an axis."""
    return reduce(np.maximum, (np.abs(pixels[..., channel] - colour[channel]) for channel in range(3)))


def _has_plain_outline(pixels: np.ndarray) -> bool:
    if min(pixels.shape[:2]) < SIDE:
        return False
    outline = _outline(pixels[1:-1, 1:-1])
    return bool(np.mean(_distance(outline, np.median(outline, axis=0)) <= _FAINT) >= _FRAME_SHARE)


def _cut_out(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Trim the background away. Return what is left, the background's colour, and where the garment is."""
    corners, outline = _corners(pixels), _outline(pixels)

    def support(corner: np.ndarray) -> tuple[int, int]:
        """With no margin, most of the outline may be garment, but the corners seldom are."""
        return int((_distance(corners, corner) <= 3).sum()), int((_distance(outline, corner) <= _FAINT).sum())

    plain = outline[_distance(outline, max(corners, key=support)) <= _SAME_COLOUR]
    background = np.median(plain, axis=0)
    contrast, noise = _distance(pixels, background), 4 * np.median(_distance(plain, background))
    solid = Image.fromarray((contrast > max(noise, 0.04 * contrast.max(), 3)).astype(np.uint8) * 255)
    if min(solid.size) >= 4 * SIDE:
        # Each pixel follows most of its neighbours: dust and JPEG ringing must not widen the box.
        solid = solid.filter(ImageFilter.BoxBlur(1)).point([0] * 128 + [255] * 128)
    left, top, right, bottom = solid.getbbox() or (0, 0, *solid.size)
    return pixels[top:bottom, left:right], background, contrast[top:bottom, left:right] > noise


def _ink(pixels: np.ndarray, background: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return how much each pixel stands out: 0 for the background, as in the data set."""
    shifts, contrast = pixels - background, _distance(pixels, background)
    clear = shifts[mask & (contrast > _SAME_COLOUR)]
    if not len(clear):
        return contrast * mask
    lighter = clear @ _LUMA
    is_one_sided = min(np.mean(lighter > _FAINT), np.mean(lighter < -_FAINT)) < _STRAY_SHARE
    if is_one_sided and np.abs(lighter).mean() > 0.4 * np.abs(clear).max(axis=1).mean():
        return np.abs(shifts @ _LUMA) * mask
    directions = clear / np.linalg.norm(clear, axis=1, keepdims=True)
    if np.linalg.norm(directions.mean(axis=0)) > 0.97:  # one colour, of about the background's brightness
        return contrast * mask
    # The garment is both lighter and darker than its background, so only its own shades say anything.
    return (pixels @ _LUMA) * (contrast > _FAINT) * mask
