"""Laying out x-y charts, which the page templates draw as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 700, 15, 275
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7b3294")

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    series: dict[str, list[Point]]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @property
    def colours(self) -> list[str]:
        """One for each series. The first few can be told apart with any kind of colour blindness."""
        if len(self.series) <= len(_COLOURS):
            return list(_COLOURS)
        return [f"hsl({360 * n / len(self.series):.0f} 75% {32 + 16 * (n % 2)}%)" for n in range(len(self.series))]


def lay_out(series: Mapping[str, Sequence[Point]], log_x: bool = False, from_zero: bool = True) -> Chart:
    xs, ys = np.array([point for points in series.values() for point in points], float).T
    x_ticks = 2.0 ** _whole_numbers_around(*np.log2([xs.min(), xs.max()])) if log_x else _ticks(xs)
    y_ticks = _ticks(ys, from_zero)
    scale = np.log2 if log_x else np.asarray

    def x(value: float) -> float:
        return round(float(np.interp(scale(value), scale(x_ticks[[0, -1]]), (_LEFT, _RIGHT))), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, y_ticks[[0, -1]], (_BOTTOM, _TOP))), 1)

    return Chart(
        {name: [(x(a), y(b)) for a, b in points] for name, points in series.items()},
        [(x(tick), f"{tick:g}") for tick in x_ticks],
        [(y(tick), f"{tick:g}") for tick in y_ticks],
    )


def _ticks(values: np.ndarray, from_zero: bool = True) -> np.ndarray:
    """Return round ticks that span the values."""
    low, high = (min(0.0, values.min()), max(0.0, values.max())) if from_zero else (values.min(), values.max())
    rough = (high - low) / 5 or 1.0
    step = next(step for step in np.array((1, 2, 5, 10)) * 10 ** np.floor(np.log10(rough)) if step >= rough)
    return step * _whole_numbers_around(low / step, high / step)


def _whole_numbers_around(low: float, high: float) -> np.ndarray:
    return np.arange(np.floor(low), max(np.ceil(high), np.floor(low) + 1) + 1)
