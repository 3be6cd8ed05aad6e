"""What a training run may be told, and what it does when it is not."""

from dataclasses import dataclass, replace

from fmx.core.card import Preprocessing
from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.data.datasets import Dataset

PHOTO_NETWORK = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"  # docs/training.md says why
OWN_NETWORKS = ("googlenet", "resnet")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    arch: str | None = None  # a pretrained network for colour photos, and googlenet for grey pictures
    pretrained: StrPath | None = None  # the weights to start from, in place of a download
    width: float | None = None
    size: int | None = None  # 224 for googlenet, 32 for resnet, and a pretrained network's own
    channels: int | None = None  # 1 if the pictures are grey, else 3
    epochs: float | None = None
    minutes: float | None = None
    seed: int = 0
    flip: bool = True
    grow: bool | None = None  # start small and narrow; by default on a CPU, from 112 pixels
    device: str = "auto"
    threads: int | None = None

    @property
    def is_fine_tuning(self) -> bool:
        return self.arch not in OWN_NETWORKS


def settled(settings: TrainSettings, pictures: Dataset) -> TrainSettings:
    """Return the settings with an architecture and its channels."""
    channels = settings.channels or _channels_of(pictures)
    is_for_scratch = settings.width is not None or settings.channels == 1
    is_photos = channels == 3 and not is_for_scratch
    settings = replace(
        settings, arch=settings.arch or (PHOTO_NETWORK if is_photos or settings.pretrained else "googlenet")
    )
    if not settings.is_fine_tuning:
        if settings.pretrained:
            raise FmxError(f"{settings.arch} trains from scratch; --pretrained is for timm:NAME and torchvision:NAME")
        return replace(settings, channels=channels)
    if str(settings.arch).partition(":")[0] not in ("timm", "torchvision") or str(settings.arch).count(":") != 1:
        raise FmxError(f"fmx trains googlenet, resnet, timm:NAME and torchvision:NAME, not {settings.arch!r}")
    if is_for_scratch:
        raise FmxError(f"the weights of {settings.arch} fix its width and its channels; drop --width and --channels")
    return replace(settings, channels=3)


def _channels_of(dataset: Dataset) -> int:
    thumbnails = dataset.shuffled().select(slice(64)).tensor(Preprocessing(channels=3, size=(16, 16)))
    return 1 if (thumbnails == thumbnails[:, :1]).all() else 3
