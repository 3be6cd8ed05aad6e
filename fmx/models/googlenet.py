"""The GoogLeNet of the Fashion-MNIST tutorial. Attribute names and positions are its checkpoints' keys."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

# Per Inception block: p1_1, p2_1, p2_2, p3_1, p3_2, p4_2.
_BLOCK3 = ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64))
_BLOCK4 = (
    (192, 96, 208, 16, 48, 64),
    (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64),
    (112, 128, 288, 32, 64, 64),  # the paper has 144 where the tutorial has 128
    (256, 160, 320, 32, 128, 128),
)
_BLOCK5 = ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128))


class Inception(nn.Module):
    """Four paths that keep the spatial size, concatenated on channels."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        single, reduce3, wide3, reduce5, wide5, pooled = widths
        self.p1_1 = nn.Conv2d(channels, single, 1)
        self.p2_1 = nn.Conv2d(channels, reduce3, 1)
        self.p2_2 = nn.Conv2d(reduce3, wide3, 3, padding=1)
        self.p3_1 = nn.Conv2d(channels, reduce5, 1)
        self.p3_2 = nn.Conv2d(reduce5, wide5, 5, padding=2)
        self.p4_1 = nn.MaxPool2d(3, stride=1, padding=1)
        self.p4_2 = nn.Conv2d(channels, pooled, 1)
        self.out_channels = single + wide3 + wide5 + pooled

    def forward(self, x: Tensor) -> Tensor:
        paths = (
            relu(self.p1_1(x)),
            relu(self.p2_2(relu(self.p2_1(x)))),
            relu(self.p3_2(relu(self.p3_1(x)))),
            relu(self.p4_2(self.p4_1(x))),
        )
        return torch.cat(paths, dim=1)


class GoogLeNet(nn.Module):
    """`padding` is that of block2's 3x3 convolution: 3 in the tutorial, 1 in the paper."""

    def __init__(self, channels: int = 1, classes: int = 10, width: float = 1.0, padding: int = 3) -> None:
        super().__init__()

        def scaled(count: int) -> int:
            # Narrower networks keep to multiples of 16, which the fast INT8 kernels work in.
            return count if width == 1 else max(16, 16 * round(count * width / 16))

        stem, features = scaled(64), scaled(192)

        def inceptions(plan: Sequence[Sequence[int]]) -> list[Inception]:
            nonlocal features
            blocks = []
            for widths in plan:
                blocks.append(Inception(features, [scaled(count) for count in widths]))
                features = blocks[-1].out_channels
            return blocks

        self.block1 = nn.Sequential(nn.Conv2d(channels, stem, 7, stride=2, padding=3), nn.ReLU(), _pool())
        self.block2 = nn.Sequential(
            nn.Conv2d(stem, stem, 1), nn.ReLU(), nn.Conv2d(stem, features, 3, padding=padding), nn.ReLU(), _pool()
        )
        self.block3 = nn.Sequential(*inceptions(_BLOCK3), _pool())
        self.block4 = nn.Sequential(*inceptions(_BLOCK4), _pool())
        self.block5 = nn.Sequential(
            *inceptions(_BLOCK5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)
        )
        self.apply(initialise)

    def forward(self, x: Tensor) -> Tensor:
        return self.block5(self.block4(self.block3(self.block2(self.block1(x)))))


def initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    elif isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, std=0.01)
    else:
        return
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _pool() -> nn.MaxPool2d:
    return nn.MaxPool2d(3, stride=2, padding=1)
