"""Timing a file of two stages truthfully. It takes as long as its pictures are hard, and noise is not like them."""

import numpy as np

from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import random_batch
from fmx.runtime.model_file import ModelFile
from fmx.runtime.scoring import Scoring

SECOND_STAGE, MARGIN_NAME = "stage2/", "gate/margin"  # the prefix of its nodes, and the constant that admits to it
STAND_INS = 128

_BEFORE_MARGIN = MARGIN_NAME.encode() + b"\x4a\x04"  # in a TensorProto, four bytes of raw data follow the name


def with_margin(model: ModelFile, margin: float) -> ModelFile:
    """Return the same file, but passing on the pictures whose answer leads by less than `margin`."""
    before, found, after = model.content.partition(_BEFORE_MARGIN)
    if not found:
        return model
    changed = ModelFile.from_bytes(before + found + np.float32(margin).tobytes() + after[4:], model.path)
    return changed.with_card(model.card) if model.card else changed


def with_stand_ins(model: ModelFile) -> tuple[ModelFile, np.ndarray]:
    """Return a file and random inputs, of which it passes on the share that `optimize` saw among real pictures."""
    if model.card is None or model.card.second_stage is None:
        return model, random_batch(model, 1)
    inputs, scoring = random_batch(model, STAND_INS), Scoring.of(model)
    inputs *= np.linspace(0.5, 2, STAND_INS, dtype=np.float32)[
        np.random.default_rng(0).permutation(STAND_INS), None, None, None
    ]
    first = open_session(with_margin(model, -1), "cpu")
    leads = scoring.margins(scoring.logits(np.concatenate([first.run(each[None]) for each in inputs])))
    return with_margin(model, float(np.quantile(leads, model.card.second_stage.share))), inputs
