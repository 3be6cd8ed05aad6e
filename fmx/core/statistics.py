"""How far a share measured on a sample can be trusted."""

import math

import numpy as np

_BINS = 10


def wilson_interval(share: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """Return the interval for a share of `count` trials: 95% by default."""
    centre = share + z * z / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return max(0.0, (centre - margin) / (1 + z * z / count)), min(1.0, (centre + margin) / (1 + z * z / count))


def is_clearly_more(won: int, lost: int, z: float = 3.0) -> bool:
    """Say whether one of two rivals beats the other beyond chance, from the trials on which they differ."""
    return won - lost > z * math.sqrt(won + lost)


def paired_interval(won: float, lost: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """Return the interval for a gain in accuracy on the same trials, by Agresti and Min's method."""
    won, lost, count = won + 0.5, lost + 0.5, count + 2
    centre, margin = (won - lost) / count, z * math.sqrt(won + lost - (won - lost) ** 2 / count) / count
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def reliability(confidences: np.ndarray, rights: np.ndarray) -> np.ndarray:
    """Return a row for each tenth of the range that has answers: their mean confidence, accuracy and share."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    members = (bins == each for each in np.unique(bins))
    return np.array([(confidences[each].mean(), rights[each].mean(), each.mean()) for each in members])


def calibration_error(confidences: np.ndarray, rights: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy."""
    confidence, accuracy, share = reliability(confidences, rights).T
    return float(np.abs(confidence - accuracy) @ share)
