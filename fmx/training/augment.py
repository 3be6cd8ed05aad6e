"""Random changes to a training batch."""

import numpy as np

_MAX_SHIFT = 1 / 18  # of the side
_ERASED_SHARE = 0.25  # of the pictures


def augment(batch: np.ndarray, rng: np.random.Generator, flip: bool, erase: bool) -> np.ndarray:
    """Shift each picture, mirror half if `flip`, and blank a patch in some if `erase`."""
    height, width = batch.shape[2:]
    margin = max(1, round(min(height, width) * _MAX_SHIFT))
    padded = np.pad(batch, ((0, 0), (0, 0), (margin, margin), (margin, margin)))
    changed = np.empty_like(batch)
    for source, picture in zip(padded, changed, strict=True):
        top, left = rng.integers(2 * margin + 1, size=2)
        window = source[:, top : top + height, left : left + width]
        picture[...] = window[:, :, ::-1] if flip and rng.random() < 0.5 else window
        if erase and rng.random() < _ERASED_SHARE:
            tall, wide = (rng.uniform(0.15, 0.45, 2) * (height, width)).astype(int)
            top, left = rng.integers((height - tall + 1, width - wide + 1))
            picture[:, top : top + tall, left : left + wide] = 0
    return changed
