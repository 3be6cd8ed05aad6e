"""Tuning a network that already works, for a set time, towards a teacher that sees the same changed pictures."""

import math
import time
from collections import deque

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, mse_loss

from fmx.core.card import Preprocessing
from fmx.core.progress import log, progress_bar
from fmx.data.datasets import Dataset
from fmx.runtime.scoring import Scoring
from fmx.training.augment import collaged, shifted
from fmx.training.host import borrowed_torch, torch_device
from fmx.training.learner import Learner
from fmx.training.schedule import Course
from fmx.training.soap import Soap
from fmx.training.trainer import Teacher, Trainer

# Tried on flower networks, cut down. The rate is relative to the size of each channel's weights.
_RATE, _PROJECTION_RATE = 0.015, 0.01
_LABEL_WEIGHT, _LOGIT_WEIGHT, _HINT_WEIGHT = 0.2, 2.0, 6.0
_MOST_EPOCHS = 300
_REMEMBERED_BYTES, _MOST_REVISIONS = 1_000_000_000, 8

Maps = tuple[tuple[int, ...], tuple[int, ...]]  # the shapes that follow the network's logits, and the teacher's


class _Apprentice(Learner):
    """A few logits say little about a picture. So each place in its last map also learns to predict the teacher's."""

    def __init__(self, network: nn.Module, maps: Maps, device: torch.device, multi_label: bool) -> None:
        (own, *_), (theirs, *_) = self._maps = maps
        optimizers: list[torch.optim.Optimizer] = [Soap(network.to(device).parameters(), _RATE)]
        self._projection = None
        if own and theirs:
            self._projection = nn.Sequential(nn.BatchNorm2d(own, affine=False), nn.Conv2d(own, theirs, 1)).to(device)
            for weight in self._projection.parameters():
                nn.init.zeros_(weight)
            optimizers.append(torch.optim.Adam(self._projection.parameters(), _PROJECTION_RATE, betas=(0.9, 0.99)))
        super().__init__(network, optimizers, device, multi_label, _LABEL_WEIGHT)

    def _pooled(self, taught: np.ndarray) -> np.ndarray:
        """Return the teacher's logits, and its map at the size of the network's."""
        logits, flat = np.split(taught, [taught.shape[1] - math.prod(self._maps[1])], axis=1)
        if self._projection is None:
            return logits
        (_, rows, columns), theirs = self._maps
        hints = adaptive_avg_pool2d(torch.from_numpy(flat).unflatten(1, theirs), (rows, columns))
        return np.hstack([logits, hints.flatten(1).numpy()])

    def _loss(self, logits: Tensor, labels: Tensor | None, taught: Tensor | None) -> Tensor:
        assert taught is not None
        classes = logits.shape[1] - math.prod(self._maps[0])
        ours, theirs = logits[:, :classes], taught[:, :classes]
        shift = (ours - theirs).mean(1, keepdim=True) if classes > 1 and not self._multi_label else 0
        miss = mse_loss(ours - shift, theirs) / (theirs.var(0).mean() + 1e-12)
        loss = super()._loss(ours, labels, theirs) + _LOGIT_WEIGHT * miss
        if self._projection is None:
            return loss
        own_map = logits[:, classes:].unflatten(1, self._maps[0])
        hints = taught[:, classes:].unflatten(1, (-1, *own_map.shape[2:]))
        hints = hints - hints.mean((0, 2, 3), keepdim=True)
        return loss + _HINT_WEIGHT * mse_loss(self._projection(own_map), hints / (hints.std() + 1e-12))


class _Reviser(_Apprentice):
    """A teacher takes far longer over a batch than its pupil. So the pupil spends as long again on earlier batches."""

    def __init__(self, network: nn.Module, maps: Maps, device: torch.device, multi_label: bool) -> None:
        super().__init__(network, maps, device, multi_label)
        self._lessons: deque[tuple[np.ndarray, np.ndarray | None, np.ndarray]] = deque()
        self._rng, self._idle_since = np.random.default_rng(0), time.monotonic()

    def learn(self, images: np.ndarray, labels: np.ndarray | None, taught: np.ndarray | None, rate: float) -> float:
        assert taught is not None
        deadline, taught = 2 * time.monotonic() - self._idle_since, self._pooled(taught)
        loss = super().learn(images, labels, taught, rate)
        for _ in range(min(len(self._lessons), _MOST_REVISIONS)):
            if time.monotonic() > deadline:
                break
            halves, its_labels, its_taught = self._lessons[self._rng.integers(len(self._lessons))]
            super().learn(halves.astype(np.float32), its_labels, its_taught, rate)
        self._lessons.append((images.astype(np.float16), labels, taught))
        if len(self._lessons) * (images.nbytes / 2 + taught.nbytes) > _REMEMBERED_BYTES:
            self._lessons.popleft()
        self._idle_since = time.monotonic()
        return loss


def tune_network(
    network: nn.Module,
    recipe: Preprocessing,
    data: Dataset,
    teacher: Teacher,
    maps: Maps,
    scoring: Scoring,
    minutes: float,
    threads: int,
) -> None:
    """Train `network` in place."""
    device = torch_device("auto")
    with borrowed_torch(threads), progress_bar("Training", 1) as advance:
        learner = _Reviser(network, maps, device, scoring.is_multi_label)
        changes = shifted if recipe.garment else collaged
        trainer = Trainer(
            learner, recipe, data, epochs=_MOST_EPOCHS, seed=0, changes=changes, course=Course(), teacher=teacher
        )
        shown = 0.0
        for _ in trainer.run(None, minutes):
            advance(trainer.position.progress - shown)
            shown = trainer.position.progress
    log.info(f"trained on {device} for {trainer.history[-1].epoch:.3g} epochs of {len(data)} pictures")
