"""Rounding weights to their INT8 grid so that the errors cancel."""

import numpy as np
import scipy.linalg

_BLOCK = 32


def round_weights(weight: np.ndarray, levels: int, covariance: np.ndarray | None = None) -> np.ndarray:
    """Snap each output channel to `levels` steps either side of zero.

    Given the covariance of the input channels, they are rounded one at a time, liveliest first, and those still to
    come make up for each one's error, as in GPTQ. The largest weight stays, so a quantizer finds the same grid;
    so do zeros, which `wide_stem` leaves out.
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    peak = np.maximum(np.abs(kernels).max(axis=(1, 2), keepdims=True), 1e-20)
    exact = np.ascontiguousarray((kernels / peak * levels).transpose(1, 0, 2))  # inputs, outputs, taps
    stays = (np.abs(exact) == levels) | (exact == 0)
    if covariance is None:
        rounded = _round_kernels(exact, levels)
    else:
        order, stand_ins = _stand_ins(covariance)
        rounded, wanted = np.empty_like(exact), exact[order]
        errors = np.empty((len(order), exact[0].size), exact.dtype)
        for start in range(0, len(order), _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted[block] += (stand_ins[:start, block].T @ errors[:start]).reshape(-1, *exact.shape[1:])
            for at, channel in enumerate(order[block], start):
                target = wanted[at] + (stand_ins[start:at, at] @ errors[start:at]).reshape(exact.shape[1:])
                rounded[channel] = np.where(stays[channel], exact[channel], _round_kernels(target, levels))
                errors[at] = (target - rounded[channel]).ravel()
    return (rounded.transpose(1, 0, 2) * peak / levels).reshape(weight.shape).astype(np.float32)


def _stand_ins(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of the channels, and for each, the weights that predict it from the later ones."""
    order = np.argsort(-np.diag(covariance))
    factor = np.linalg.cholesky(covariance[np.ix_(order[::-1], order[::-1])])
    inverse = scipy.linalg.lapack.dtrtri(factor, lower=1)[0][::-1, ::-1]
    return order, (-inverse / np.diag(inverse)[:, None]).astype(np.float32)


def _round_kernels(exact: np.ndarray, levels: int) -> np.ndarray:
    """Keep the sum along the last axis: neighbouring pixels are alike, so a kernel's errors add up unless they cancel.

    The taps that were closest to rounding the other way are flipped until they do.
    """
    rounded = exact.round()
    if exact.shape[-1] > 1:
        error = exact - rounded
        flips = error.sum(axis=-1, keepdims=True).round()
        closeness_rank = np.argsort(np.argsort(-error * np.sign(flips)))
        rounded += np.sign(flips) * (closeness_rank < np.abs(flips))
    return rounded.clip(-levels, levels)
