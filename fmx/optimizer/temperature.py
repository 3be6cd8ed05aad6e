"""How much sharper or softer a model's confidences must be, to fit some labels."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from fmx.runtime.scoring import Scoring


def fitted_sharpness(scoring: Scoring, logits: np.ndarray, targets: np.ndarray, most: float) -> float:
    """Return the factor for the logits, from 1 / `most` to `most`. Label smoothing alone skews them severalfold."""

    def at(exponent: float) -> float:
        return surprise(scoring, math.exp(exponent) * logits, targets)

    return math.exp(minimize_scalar(at, bounds=(-math.log(most), math.log(most)), options={"xatol": 0.001}).x)


def surprise(scoring: Scoring, logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the labels' negative log-likelihood."""
    return float(-np.log(chance_of(targets, scoring.probabilities(logits.astype(np.float64))).clip(1e-300)).sum())


def chance_of(answers: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Of each picture's class, or of its whole row of tags."""
    if answers.ndim == 2:
        return np.where(answers, probabilities, 1 - probabilities).prod(axis=1)
    return probabilities[np.arange(len(answers)), answers]
