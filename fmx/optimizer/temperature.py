"""How much sharper or softer a model's confidences must be, to fit some labels."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from fmx.runtime.scoring import Scoring


def fitted_sharpness(scoring: Scoring, logits: np.ndarray, targets: np.ndarray, most: float) -> float:
    """Return the factor for the logits, from 1 / `most` to `most`. Label smoothing alone skews them severalfold."""

    def surprise(exponent: float) -> float:
        chances = chance_of(targets, scoring.probabilities(math.exp(exponent) * logits.astype(np.float64)))
        return float(-np.log(chances.clip(1e-300)).mean())

    return math.exp(minimize_scalar(surprise, bounds=(-math.log(most), math.log(most)), options={"xatol": 0.001}).x)


def chance_of(answers: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Of each picture's class, or of its whole row of tags."""
    if answers.ndim == 2:
        return np.where(answers, probabilities, 1 - probabilities).prod(axis=1)
    return probabilities[np.arange(len(answers)), answers]
