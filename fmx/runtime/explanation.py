"""What an answer rests on, found by covering each part of the picture in turn. It needs no gradient."""

from itertools import product

import numpy as np

from fmx.data.images import Picture
from fmx.data.preprocess import prepare, to_tensor
from fmx.runtime.bulk_settings import plan_for
from fmx.runtime.classifier import Classifier
from fmx.runtime.engines.devices import open_session
from fmx.runtime.parallel_sessions import SessionPool
from fmx.runtime.scoring import Scoring
from fmx.runtime.stages import with_margin

_CELLS = 10  # along each side. A cover is two cells wide, and moves by one


def explain(picture: Picture, model: Classifier) -> np.ndarray:
    """Return a map of the model's input, from 0 to 1 where covering it costs the answer most."""
    pixels = prepare(picture, model.preprocessing).pixels
    return Explainer(model).heat(pixels, model.predict([picture], top_k=1)[0].index)


class Explainer:
    def __init__(self, classifier: Classifier) -> None:
        self._recipe, self._scoring, session = classifier.preprocessing, classifier.scoring, classifier.session
        # The jump from one stage's logits to the other's would read as a cause, so the second judges every cover.
        careful = open_session(with_margin(classifier.model, np.inf), session.device, session.threads)
        self._pool = SessionPool(careful, plan_for(session))

    def heat(self, pixels: np.ndarray, answer: int) -> np.ndarray:
        covers = [(slice(0), slice(0)), *product(*map(_spans, pixels.shape[:2]))]
        colour = np.median(pixels, axis=(0, 1))

        def leads(start: int) -> np.ndarray:
            covered = []
            for cover in covers[start : start + self._pool.plan.batch]:
                covered.append(pixels.copy())
                covered[-1][cover] = colour
            return _leads(self._scoring, self._pool.run(to_tensor(covered, self._recipe)), answer)

        found = np.concatenate(list(self._pool.map(leads, range(0, len(covers), self._pool.plan.batch))))
        losses, counts = np.zeros((2, *pixels.shape[:2]), np.float32)
        for cover, lead in zip(covers, found, strict=True):
            losses[cover] += found[0] - lead
            counts[cover] += 1
        heat = (losses / counts).clip(0)
        return heat / (heat.max() or 1)


def _spans(side: int) -> list[slice]:
    edges = np.linspace(0, side, min(side, _CELLS) + 1).round().astype(int).tolist()
    return list(map(slice, [0, *edges[:-1]], [*edges[1:], side]))


def _leads(scoring: Scoring, outputs: np.ndarray, answer: int) -> np.ndarray:
    """Return the answer's log odds, which still move where its confidence stays at 100%."""
    logits = scoring.logits(outputs)
    if scoring.is_multi_label:
        return logits[:, answer]
    return logits[:, answer] - np.logaddexp.reduce(np.delete(logits, answer, axis=1), axis=1)
