"""The covariances and ridge regressions that rounding, pruning and refitting all rest on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_UNKNOWNS = 5_000  # per output. A larger layer is not refitted: its Gram matrix would take gigabytes.
_ROWS_AT_ONCE = 512  # with fewer, adding the products up costs more than computing them
_RIDGES = (1e-5, 1e-3, 0.01, 0.1, 0.3, 1.0, 3.0, 30.0)


class Moments:
    """The running mean and covariance of rows of channels."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = self._sum = self._products = np.zeros(())
        self._pending: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> "Moments":
        if not self.count:  # products about a point near the mean lose little to float32
            self._origin = rows.mean(axis=0)
        self._pending.append(rows - self._origin)
        self._sum = self._sum + self._pending[-1].sum(axis=0, dtype=np.float64)
        self.count += len(rows)
        if sum(map(len, self._pending)) >= _ROWS_AT_ONCE:
            self._multiply()
        return self

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.count

    @property
    def covariance(self) -> np.ndarray:
        self._multiply()
        return self._products / self.count - np.outer(self._sum, self._sum) / self.count**2

    def _multiply(self) -> None:
        if self._pending:
            rows, self._pending = np.concatenate(self._pending), []
            self._products = np.add(self._products, rows.T @ rows, dtype=np.float64)


def damped(gram: np.ndarray, share: float) -> np.ndarray:
    """Add a ridge: that share of the mean variance, as if each channel had noise of its own."""
    result = gram.astype(np.float64)
    result[np.diag_indices_from(result)] += share * np.trace(gram) / len(gram) + 1e-30
    return result


def solve(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Solve the normal equations. SciPy is not used, since its BLAS threads would fight NumPy's."""
    return np.linalg.solve(gram, cross)


class Fit(NamedTuple):
    weight: np.ndarray  # outputs first
    bias: np.ndarray
    miss: float  # the mean squared error on rows that were left out


def best_ridge(rows: np.ndarray, targets: np.ndarray) -> Fit:
    """Use the ridge that does best on a fifth of the rows when those are left out. If none helps, the fit is zero."""
    kept = len(rows) * 4 // 5

    def fitted(count: int, ridges: Sequence[float]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        mean, offset = rows[:count].mean(axis=0), targets[:count].mean(axis=0)
        centred = rows[:count] - mean
        gram, cross = centred.T @ centred, centred.T @ (targets[:count] - offset)
        for weight in (solve(damped(gram, ridge), cross) for ridge in ridges):
            yield weight.T, offset - mean @ weight

    misses = [
        np.square(rows[kept:] @ weight.T + bias - targets[kept:]).mean() for weight, bias in fitted(kept, _RIDGES)
    ]
    if min(misses) >= (unfitted := np.square(targets[kept:]).mean()):
        return Fit(np.zeros((targets.shape[1], rows.shape[1])), np.zeros(targets.shape[1]), float(unfitted))
    return Fit(*next(fitted(len(rows), [_RIDGES[np.argmin(misses)]])), float(min(misses)))
