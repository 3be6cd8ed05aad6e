"""Laying out x-y charts, which the page templates draw as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 700, 15, 275

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    series: dict[str, list[Point]]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(series: Mapping[str, Sequence[Point]], log_x: bool = False) -> Chart:
    xs, ys = np.array([point for points in series.values() for point in points], float).T
    x_ticks = 2.0 ** _whole_numbers_around(*np.log2([xs.min(), xs.max()])) if log_x else _ticks(xs)
    y_ticks = _ticks(ys)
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


def _ticks(values: np.ndarray) -> np.ndarray:
    """Return round ticks that span the values and zero."""
    low, high = min(0.0, values.min()), max(0.0, values.max())
    rough = (high - low) / 5 or 1.0
    step = next(step for step in np.array((1, 2, 5, 10)) * 10 ** np.floor(np.log10(rough)) if step >= rough)
    return step * _whole_numbers_around(low / step, high / step)


def _whole_numbers_around(low: float, high: float) -> np.ndarray:
    return np.arange(np.floor(low), max(np.ceil(high), np.floor(low) + 1) + 1)
