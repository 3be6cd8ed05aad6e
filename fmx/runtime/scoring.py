"""What a model's outputs mean: as logits, as confidences and as answers."""

from dataclasses import dataclass

import numpy as np

from fmx.core.card import Activation, Card, Task
from fmx.runtime.model_file import ModelFile

_TINY = 1e-30


@dataclass(frozen=True)
class Scoring:
    task: Task = "single-label"
    activation: Activation = "none"
    temperature: float = 1.0

    @classmethod
    def of(cls, model: ModelFile) -> "Scoring":
        card = model.card or Card()
        return cls(card.task, model.activation, card.calibration.temperature if card.calibration else 1.0)

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi-label"

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """Undo the graph's activation. One score for two classes becomes a logit for each."""
        logits = outputs
        if self.activation in ("softmax", "sigmoid"):
            logits = np.log(outputs.clip(_TINY))
        if self.activation == "sigmoid":
            logits = logits - np.log((1 - outputs).clip(np.finfo(np.float32).epsneg))
        if outputs.shape[1] == 1 and not self.is_multi_label:
            return np.concatenate([np.zeros_like(logits), logits], axis=1)
        return logits

    def confidences(self, outputs: np.ndarray) -> np.ndarray:
        if self.activation in ("softmax", "sigmoid") and outputs.shape[1] > 1 and self.temperature == 1:
            return outputs
        return self.probabilities(self.logits(outputs) / self.temperature)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.is_multi_label:
            return np.exp(-np.logaddexp(0, -logits))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def answers(self, logits: np.ndarray) -> np.ndarray:
        """Return a class for each picture, or a row that says which tags it has: the form of a data set's targets."""
        return logits > 0 if self.is_multi_label else logits.argmax(axis=1)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        """Return how far each picture's logits are from giving another answer."""
        if self.is_multi_label:
            return np.abs(logits).min(axis=1)
        return np.ptp(np.partition(logits, -2, axis=1)[:, -2:], axis=1)


def agree(answers: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Say for each picture whether two answers, or an answer and a target, are the same in every part."""
    return (answers == others).reshape(len(answers), -1).all(axis=1)
