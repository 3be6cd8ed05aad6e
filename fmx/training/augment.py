"""Random changes to a training batch."""

import numpy as np
import torch
from torchvision.transforms import v2

_LEAST_AREA = 0.4  # of a photo, that a crop keeps
# Tuned on Fashion-MNIST.
_MAX_SHIFT = 1 / 18  # of the side
_ERASED_SHARE = 0.25  # of the pictures


def augment(batch: np.ndarray, seed: int, flip: bool, erase: bool) -> np.ndarray:
    """Shift each picture, mirror half if `flip`, and blank a patch in some if `erase`. This reseeds PyTorch."""
    size = batch.shape[2:]
    steps = [
        v2.RandomCrop(size, padding=max(1, round(min(size) * _MAX_SHIFT))),
        v2.RandomHorizontalFlip(0.5 if flip else 0),
        _eraser(erase),
    ]
    return _applied(steps, batch, seed)


def augment_photos(batch: np.ndarray, seed: int, erase: bool) -> np.ndarray:
    """Enlarge a random part of each picture, mirror half, and blank some patches if `erase`. This reseeds PyTorch."""
    crop = v2.RandomResizedCrop(batch.shape[2:], scale=(_LEAST_AREA, 1), antialias=False)
    return _applied([crop, v2.RandomHorizontalFlip(), _eraser(erase)], batch, seed)


def _eraser(erase: bool) -> v2.Transform:
    return v2.RandomErasing(_ERASED_SHARE if erase else 0, scale=(0.02, 0.2), ratio=(0.4, 2.5))


def _applied(steps: list[v2.Transform], batch: np.ndarray, seed: int) -> np.ndarray:
    torch.default_generator.manual_seed(seed)
    return torch.stack(list(map(v2.Compose(steps), torch.from_numpy(batch)))).numpy()
