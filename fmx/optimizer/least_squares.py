"""The covariances and ridge regressions that rounding, pruning and refitting all rest on."""

import numpy as np

_ROWS_AT_ONCE = 512  # with fewer, adding the products up costs more than computing them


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
