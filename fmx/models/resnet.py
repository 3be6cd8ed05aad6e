"""The residual block, and a small classifier built from it."""

from torch import Tensor, nn
from torch.nn.functional import relu

from fmx.models.googlenet import initialise


class ResidualBlock(nn.Module):
    """Adds its input to two convolutions. With `shared`, one convolution and one BatchNorm are applied twice."""

    def __init__(self, channels: int, shared: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = None if shared else nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = None if shared else nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        hidden = relu(self.bn1(self.conv1(x)))
        return relu((self.bn2 or self.bn1)((self.conv2 or self.conv1)(hidden)) + x)


class ResNet(nn.Module):
    """Three stages, each a convolution that halves the size (but for the first) and two residual blocks."""

    def __init__(self, channels: int = 1, classes: int = 10, width: float = 1.0) -> None:
        super().__init__()
        stages = []
        for stride, count in ((1, 32), (2, 64), (2, 128)):
            features = max(16, 16 * round(count * width / 16))
            entry = nn.Conv2d(channels, features, 3, stride, padding=1, bias=False)
            blocks = ResidualBlock(features), ResidualBlock(features)
            stages.append(nn.Sequential(entry, nn.BatchNorm2d(features), nn.ReLU(), *blocks))
            channels = features
        self.stages = nn.Sequential(*stages)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
        self.apply(initialise)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(x))
