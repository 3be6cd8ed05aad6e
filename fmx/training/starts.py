"""How a run starts: from nothing with one of fmx's own networks, or from a library's pretrained weights."""

from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace

from fmx.core.card import Card, Preprocessing, Source
from fmx.data.class_matching import are_garments
from fmx.models.googlenet import GoogLeNet
from fmx.models.pretrained import load_pretrained
from fmx.models.resnet import ResNet
from fmx.training.augment import cropped, shifted
from fmx.training.fine_tuner import FineTuner
from fmx.training.learner import GrowingLearner
from fmx.training.schedule import ENLARGING, FINE_TUNING, GROWING, Course, can_grow
from fmx.training.settings import TrainSettings
from fmx.training.trainer import Changes

_EPOCHS = 20
_FINE_TUNING_MINUTES, _FOR_PICTURES = 8, 3000  # more pictures get more time in proportion


@dataclass(frozen=True)
class Start:
    learner: GrowingLearner | FineTuner
    card: Card  # with the network's source and preprocessing
    course: Course
    changes: Changes
    epochs: float
    minutes: float | None


def from_pretrained(card: Card, settings: TrainSettings, device: torch.device, pictures: int) -> Start:
    torch.default_generator.manual_seed(settings.seed)
    network, card = load_pretrained(str(settings.arch), settings.pretrained, settings.size, card)
    assert card.preprocessing is not None
    is_convolutional = not any(key in name for name in network.state_dict() for key in ("attn", "attention", "token"))
    grow = is_convolutional and _grows(settings, card.preprocessing, device)
    usual_minutes = None if settings.epochs else _FINE_TUNING_MINUTES * max(1, pictures / _FOR_PICTURES)
    return Start(
        FineTuner(network, device),
        card,
        ENLARGING if grow else FINE_TUNING,
        partial(cropped, flip=settings.flip),
        settings.epochs or _EPOCHS,
        settings.minutes or usual_minutes,
    )


def from_scratch(card: Card, settings: TrainSettings, device: torch.device) -> Start:
    """A card that has a preprocessing keeps it."""
    is_googlenet, width, classes = settings.arch == "googlenet", settings.width or 1.0, len(card.labels)
    side, channels = settings.size or (224 if is_googlenet else 32), settings.channels or 3
    is_fashion = channels == 1 and are_garments(card.labels)
    recipe = card.preprocessing or Preprocessing(channels=channels, size=(side, side), garment=is_fashion)
    padding = 3 if recipe.channels == 1 else 1

    def build(share: float) -> torch.nn.Module:
        if is_googlenet:
            return GoogLeNet(recipe.channels, classes, share * width, padding)
        return ResNet(recipe.channels, classes, share * width)

    options = {"width": width} | ({"padding": padding} if is_googlenet else {})
    return Start(
        GrowingLearner(build, settings.seed, device),
        replace(card, preprocessing=recipe, source=Source(architecture=str(settings.arch), options=options)),
        GROWING if _grows(settings, recipe, device) else Course(),
        partial(shifted, flip=settings.flip),
        settings.epochs or _EPOCHS,
        settings.minutes,
    )


def _grows(settings: TrainSettings, recipe: Preprocessing, device: torch.device) -> bool:
    return device.type == "cpu" and can_grow(min(recipe.size)) if settings.grow is None else settings.grow
