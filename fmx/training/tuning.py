"""Tuning a network that already works, for a set time, towards a teacher that sees the same changed pictures."""

import torch
from torch import nn

from fmx.core.card import Preprocessing
from fmx.core.progress import log, progress_bar
from fmx.data.datasets import Dataset
from fmx.runtime.scoring import Scoring
from fmx.training.augment import cropped, shifted
from fmx.training.host import borrowed_torch, torch_device
from fmx.training.learner import Learner
from fmx.training.schedule import Course
from fmx.training.trainer import Teacher, Trainer

# Tried on ResNet-18, fine-tuned on flowers and cut down. The rate is relative to the size of each channel's weights.
_RATE, _LABEL_WEIGHT = 0.008, 0.2
_MOST_EPOCHS = 300


def tune_network(
    network: nn.Module,
    recipe: Preprocessing,
    data: Dataset,
    teacher: Teacher,
    scoring: Scoring,
    minutes: float,
    threads: int,
) -> None:
    """Train `network` in place."""
    device = torch_device("auto")
    with borrowed_torch(threads), progress_bar("Training", 1) as advance:
        optimizer = torch.optim.Adam(network.to(device).parameters(), _RATE, betas=(0.9, 0.99), fused=True)
        learner = Learner(network, [optimizer], device, scoring.is_multi_label, _LABEL_WEIGHT)
        changes = shifted if recipe.garment else cropped
        trainer = Trainer(
            learner, recipe, data, epochs=_MOST_EPOCHS, seed=0, changes=changes, course=Course(), teacher=teacher
        )
        shown = 0.0
        for _ in trainer.run(None, minutes):
            advance(trainer.position.progress - shown)
            shown = trainer.position.progress
    log.info(f"trained on {device} for {trainer.history[-1].epoch:.3g} epochs of {len(data)} pictures")
