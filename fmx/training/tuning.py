"""Tuning a network that already works, for a set time, towards a teacher that sees the same changed pictures."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fmx.core.card import Preprocessing
from fmx.core.progress import log, progress_bar
from fmx.data.datasets import Dataset
from fmx.runtime.scoring import Scoring
from fmx.training.augment import collaged, shifted
from fmx.training.host import borrowed_torch, torch_device
from fmx.training.learner import Learner
from fmx.training.schedule import Course
from fmx.training.trainer import Teacher, Trainer

# Tried on flower ResNet-18s and MobileNetV3s, cut down. The rate is relative to the size of each channel's weights.
_RATE, _LABEL_WEIGHT = 0.004, 0.2
_HINT_WEIGHT, _PROJECTION_RATE = 3.0, 0.003
_MOST_EPOCHS = 300


class _Apprentice(Learner):
    """A few logits say little about a picture. So its features also learn to predict the teacher's, linearly."""

    def __init__(self, network: nn.Module, features: tuple[int, int], device: torch.device, multi_label: bool) -> None:
        own, theirs = self._features = features
        groups = [{"params": list(network.to(device).parameters()), "lr": _RATE}]
        if own and theirs:
            self._projection = nn.Sequential(nn.BatchNorm1d(own, affine=False), nn.Linear(own, theirs)).to(device)
            for weight in self._projection.parameters():
                nn.init.zeros_(weight)
            groups.append({"params": list(self._projection.parameters()), "lr": _PROJECTION_RATE})
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        super().__init__(network, [optimizer], device, multi_label, _LABEL_WEIGHT)

    def _loss(self, logits: Tensor, labels: Tensor | None, taught: Tensor | None) -> Tensor:
        assert taught is not None
        classes = logits.shape[1] - self._features[0]
        loss = super()._loss(logits[:, :classes], labels, taught[:, :classes])
        if not all(self._features):
            return loss
        hints = taught[:, classes:] - taught[:, classes:].mean(0)
        return loss + _HINT_WEIGHT * mse_loss(self._projection(logits[:, classes:]), hints / (hints.std() + 1e-12))


def tune_network(
    network: nn.Module,
    recipe: Preprocessing,
    data: Dataset,
    teacher: Teacher,
    features: tuple[int, int],
    scoring: Scoring,
    minutes: float,
    threads: int,
) -> None:
    """Train `network` in place. `features` says how many follow its logits, and how many the teacher's."""
    device = torch_device("auto")
    with borrowed_torch(threads), progress_bar("Training", 1) as advance:
        learner = _Apprentice(network, features, device, scoring.is_multi_label)
        changes = shifted if recipe.garment else collaged
        trainer = Trainer(
            learner, recipe, data, epochs=_MOST_EPOCHS, seed=0, changes=changes, course=Course(), teacher=teacher
        )
        shown = 0.0
        for _ in trainer.run(None, minutes):
            advance(trainer.position.progress - shown)
            shown = trainer.position.progress
    log.info(f"trained on {device} for {trainer.history[-1].epoch:.3g} epochs of {len(data)} pictures")
