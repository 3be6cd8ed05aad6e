"""Random changes to a training batch. Every kind reseeds PyTorch."""

import numpy as np
import torch
from torchvision.transforms import v2

from fmx.core.card import Preprocessing
from fmx.data.datasets import Dataset
from fmx.training.schedule import Stage

_LEAST_AREA = 0.4  # of a photo, that a crop keeps
_LEAST_TAUGHT_AREA = 0.6  # closer crops are too unlike what a cut-down network will be asked about
_MOST_PASTED = 0.5  # of a photo's area, so that its label mostly holds
# Tuned on Fashion-MNIST.
_MAX_SHIFT = 1 / 18  # of the side
_ERASED_SHARE = 0.25  # of the pictures


def shifted(batch: Dataset, recipe: Preprocessing, stage: Stage, seed: int, flip: bool = True) -> np.ndarray:
    """Shift each picture a little."""
    recipe = stage.recipe(recipe)
    shift = v2.RandomCrop(recipe.size, padding=max(1, round(min(recipe.size) * _MAX_SHIFT)))
    return _applied(shift, batch.tensor(recipe), stage, seed, flip)


def cropped(
    batch: Dataset, recipe: Preprocessing, stage: Stage, seed: int, flip: bool = True, least_area: float = _LEAST_AREA
) -> np.ndarray:
    """Take a random part of each photo."""
    crop = v2.RandomResizedCrop(stage.recipe(recipe).size, scale=(least_area, 1), antialias=False)
    return _applied(crop, batch.tensor(recipe), stage, seed, flip)


def collaged(batch: Dataset, recipe: Preprocessing, stage: Stage, seed: int) -> np.ndarray:
    """Paste a patch of another photo over each, as in CutMix. A teacher has something new to say about every one."""
    images = cropped(batch, recipe, stage, seed, least_area=_LEAST_TAUGHT_AREA)
    rng, size = np.random.default_rng(seed), np.array(images.shape[2:])
    for image, other in zip(images, np.roll(images, 1, axis=0), strict=True):
        extent = (size * np.sqrt(rng.uniform(0, _MOST_PASTED))).astype(int)
        corner = rng.integers(size - extent + 1)
        rows, columns = map(slice, corner, corner + extent)
        image[:, rows, columns] = other[:, rows, columns]
    return images


def _applied(first: v2.Transform, images: np.ndarray, stage: Stage, seed: int, flip: bool) -> np.ndarray:
    """After `first`, mirror half of the pictures if `flip`, and blank a patch in some if the stage says so."""
    erase = v2.RandomErasing(_ERASED_SHARE if stage.erase else 0, scale=(0.02, 0.2), ratio=(0.4, 2.5))
    steps = v2.Compose([first, v2.RandomHorizontalFlip(0.5 if flip else 0), erase])
    torch.default_generator.manual_seed(seed)
    return torch.stack(list(map(steps, torch.from_numpy(images)))).numpy()
