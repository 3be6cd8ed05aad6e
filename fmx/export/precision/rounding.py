"""Rounding weights to their INT8 grid so that the errors cancel."""

import numpy as np


def round_weights(weight: np.ndarray, levels: int) -> np.ndarray:
    """Snap each output channel to `levels` steps either side of zero, keeping the sum of each kernel.

    Neighbouring pixels are alike, so a kernel's errors add up unless they cancel. The taps that were closest to
    rounding the other way are flipped until they do. The largest weight stays, so a quantizer finds the same grid.
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    step = np.maximum(np.abs(kernels).max(axis=(1, 2), keepdims=True), 1e-20) / levels
    exact = kernels / step
    rounded = exact.round()
    error = exact - rounded
    flips = error.sum(axis=2, keepdims=True).round()
    closeness_rank = np.argsort(np.argsort(-error * np.sign(flips), axis=2), axis=2)
    rounded += np.sign(flips) * (closeness_rank < np.abs(flips))
    return (rounded.clip(-levels, levels) * step).reshape(weight.shape).astype(np.float32)
