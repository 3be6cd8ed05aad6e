"""Random changes to a training batch."""

import numpy as np
import torch
from torchvision.transforms import v2

# Tuned on Fashion-MNIST.
_MAX_SHIFT = 1 / 18  # of the side
_ERASED_SHARE = 0.25  # of the pictures


def augment(batch: np.ndarray, seed: int, flip: bool, erase: bool) -> np.ndarray:
    """Shift each picture, mirror half if `flip`, and blank a patch in some if `erase`. This reseeds PyTorch."""
    size = batch.shape[2:]
    steps = [
        v2.RandomCrop(size, padding=max(1, round(min(size) * _MAX_SHIFT))),
        v2.RandomHorizontalFlip(0.5 if flip else 0),
        v2.RandomErasing(_ERASED_SHARE if erase else 0, scale=(0.02, 0.2), ratio=(0.4, 2.5)),
    ]
    torch.default_generator.manual_seed(seed)
    return torch.stack(list(map(v2.Compose(steps), torch.from_numpy(batch)))).numpy()
