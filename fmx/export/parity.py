"""Comparing a model file with the PyTorch module that it came from."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fmx.core.card import Card
from fmx.core.errors import FmxError
from fmx.data.data_folders import SAMPLE, open_dataset
from fmx.data.datasets import Dataset
from fmx.data.preprocess import to_tensor
from fmx.export.divergence import first_divergence
from fmx.runtime.engines.session import Session, random_batch
from fmx.runtime.scoring import Scoring, agree

# None of these is the traced batch size.
_RANDOM_BATCHES = (1, 3)
_REAL_BATCH = 7
_SAMPLE_IMAGES = 21
_DATA_IMAGES = 210
_MAX_ROUNDING_FACTOR = 5
# Lower precisions are not expected to match on noise, and must keep most answers on real pictures.
_RELATIVE_TOLERANCE = {"fp16": 0.02, "int8": 0.5, "approximate": 2.0}
_MIN_AGREEMENT = {"fp32": 1.0, "fp16": 1.0, "int8": 0.8, "approximate": 0.8}


@dataclass(frozen=True)
class Parity:
    passed: bool
    max_abs_error: float
    tolerance: float
    top1_agreement: float
    first_divergence: str | None
    images: int
    provider: str

    def __str__(self) -> str:
        where = f"; the first layer that diverges is {self.first_divergence}" if self.first_divergence else ""
        return (
            f"largest error {self.max_abs_error:.2g} (tolerance {self.tolerance:.2g}), "
            f"top-1 agrees on {self.top1_agreement:.0%} of {self.images} inputs{where}"
        )


def tolerance_for(expected: np.ndarray, precision: str) -> float:
    """FP32 gets 1e-4: less for outputs under 1, and more above 10, where float32 itself is coarser."""
    scale = float(np.abs(expected).max())
    if precision != "fp32":
        return _RELATIVE_TOLERANCE[precision] * scale
    return max(1e-4 * min(1.0, scale), 1e-5 * scale)


def compare(module: nn.Module, session: Session, data: Dataset | None = None) -> Parity:
    """Run both on real and random inputs. Without `data`, the real ones are the bundled sample."""
    card = session.model.card or Card()
    precision = "approximate" if card.approximate else card.precision
    real = _real_pictures(card, data)
    batches = (
        [batch.tensor(card.preprocessing) for batch in real.batches(_REAL_BATCH)] if real and card.preprocessing else []
    )
    if precision == "fp32" or not batches:
        batches += [_noise(session, size) for size in _RANDOM_BATCHES]

    differences, tolerances, agreements = [], [], []
    for batch in batches:
        with torch.no_grad():
            expected = module(torch.from_numpy(batch.copy())).numpy()
        expected = expected.reshape(len(batch), -1) if card.preprocessing and card.labels else expected
        actual = _run(session, batch, expected)
        allowed, difference = tolerance_for(expected, precision), float(np.abs(actual - expected).max())
        if precision == "fp32" and allowed < difference <= _MAX_ROUNDING_FACTOR * allowed:
            allowed = max(allowed, 3 * _own_rounding_error(module, batch, expected))
        differences.append(difference)
        tolerances.append(allowed)
        if expected.ndim == 2:
            agreements += _agreements(
                expected, actual, Scoring.of(session.model), allowed if _MIN_AGREEMENT[precision] == 1 else 0
            )

    agreement = float(np.mean(agreements)) if agreements else 1.0
    ratios = np.nan_to_num(np.array(differences) / np.maximum(tolerances, 1e-38), nan=np.inf)
    passed = bool(ratios.max() <= 1 and agreement >= _MIN_AGREEMENT[precision])
    layer = None if passed else first_divergence(module, session.model, batches[ratios.argmax()], precision)
    # Each batch has its own tolerance, and the one that is shown must bear the verdict out.
    tolerance = tolerances[np.argmax(differences if passed else ratios)]
    return Parity(
        passed, float(np.max(differences)), tolerance, agreement, layer, sum(map(len, batches)), session.provider
    )


def _agreements(expected: np.ndarray, actual: np.ndarray, scoring: Scoring, tie: float) -> list[bool]:
    """An answer that PyTorch gives by no more than `tie` may go either way."""
    theirs, ours = scoring.logits(expected), scoring.logits(actual)
    is_tie = scoring.margins(theirs) <= tie
    return (agree(scoring.answers(theirs), scoring.answers(ours)) | is_tie).tolist()


def _own_rounding_error(module: nn.Module, batch: np.ndarray, expected: np.ndarray) -> float:
    """Return how far float32 PyTorch is from float64. On noise, some networks alone are past the tolerance."""
    try:
        with torch.no_grad():
            exact = copy.deepcopy(module).double()(torch.from_numpy(batch).double()).numpy()
    except RuntimeError:  # forward makes float32 tensors of its own
        return 0.0
    return float(np.abs(exact.reshape(expected.shape) - expected).max())


def _real_pictures(card: Card, data: Dataset | None) -> Dataset | None:
    if card.preprocessing is None:
        return None
    if data is not None:
        return data.shuffled().select(slice(_DATA_IMAGES)).readable()
    return open_dataset(SAMPLE, "train").select(slice(_SAMPLE_IMAGES))


def _noise(session: Session, size: int) -> np.ndarray:
    recipe = session.model.card and session.model.card.preprocessing
    if not recipe:
        return 2 * random_batch(session.model, size) - 1
    pixels = np.random.default_rng(size).integers(0, 256, (size, *recipe.size, recipe.channels), np.uint8)
    return to_tensor(list(pixels), recipe)


def _run(session: Session, batch: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the file's output, or NaNs if it has none of the right shape."""
    try:
        actual = session.run(batch)
    except FmxError:
        if session.device != "cpu":
            raise
        return np.full_like(expected, np.nan)
    return actual if actual.shape == expected.shape else np.full_like(expected, np.nan)
