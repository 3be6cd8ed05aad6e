"""The training loop, resumable at any step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fmx.models.training.augment import augment
from fmx.models.training.batch_norm import add_batch_norm, fold_batch_norm
from fmx.models.training.growth import embed
from fmx.models.training.muon import ConvMuon
from fmx.models.training.schedule import Schedule, Stage
from fmx.runtime.card import Preprocessing
from fmx.runtime.datasets import Dataset
from fmx.runtime.errors import FmxError

_CONVOLUTION_RATE = 0.03
_OTHER_RATE = 0.004
_LABEL_SMOOTHING = 0.1
_TEMPERATURE = 2.0

Teacher = Callable[[Dataset], np.ndarray]


@dataclass(frozen=True)
class Epoch:
    """One point of the training curves."""

    epoch: float
    minutes: float
    size: int
    loss: float
    validation_top1: float


@dataclass
class Position:
    step: int = 0
    stage: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)


class Trainer:
    def __init__(
        self,
        build: Callable[[float], nn.Module],
        recipe: Preprocessing,
        data: Dataset,
        *,
        epochs: float,
        seed: int,
        flip: bool,
        grow: bool,
        device: torch.device,
        teacher: Teacher | None,
    ) -> None:
        """`build` makes an untrained network, with the given share of the final width."""
        self.position = Position()
        self.history: list[Epoch] = []
        self._recipe, self._data, self._seed, self._flip = recipe, data, seed, flip
        self._build, self._device, self._teacher = build, device, teacher
        # Small data sets get enough steps, and large pictures fit in memory.
        self._batch = min(len(data), int(np.clip(len(data) // 64, 16, 192 if max(recipe.size) <= 64 else 64)))
        self._steps_per_epoch = len(data) // self._batch
        images = max(1, round(epochs * self._steps_per_epoch)) * self._batch
        self._schedule = Schedule(images, grow)
        self._adopt(self._untrained(self._stage.width))
        native_bfloat16 = torch.cuda.is_bf16_supported if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported
        self._autocast = torch.autocast(device.type, torch.bfloat16, enabled=native_bfloat16())

    def run(self, validation: Dataset, minutes: float | None) -> Iterator[Epoch | None]:
        """Train until the epochs or the minutes are spent. Yield after each step, with an Epoch where one ends."""
        at = self.position
        while at.progress < 1:
            started = time.monotonic()
            self._step()
            at.step += 1
            at.progress += self._batch * self._schedule.progress_per_image(self._stage) + 1e-12
            if minutes is not None:
                at.progress = max(at.progress, (at.seconds + time.monotonic() - started) / (60 * minutes))
            if at.progress >= 1 and self._stage != self._schedule.stages[-1]:
                self._step()  # however short the run, it ends on the final network and size
            ended = at.progress >= 1 or at.step % self._steps_per_epoch == 0
            top1 = self._validate(validation) if ended else 0.0
            at.seconds += time.monotonic() - started
            if ended:
                epoch, size = at.step / self._steps_per_epoch, self._stage_recipe().size[0]
                self.history.append(Epoch(epoch, at.seconds / 60, size, float(np.mean(at.losses)), top1))
                at.losses.clear()
            yield self.history[-1] if ended else None

    def weights(self) -> dict[str, Tensor]:
        """Return the weights so far, in the layout and at the width of the finished network."""
        return fold_batch_norm(self._network if self._stage.width == 1 else self._widened(1)).state_dict()

    def state(self) -> dict[str, Any]:
        return {
            "network": self._network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "position": asdict(self.position),
            "history": [asdict(epoch) for epoch in self.history],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self._adopt(self._untrained(self._stage.width))
        self._network.load_state_dict(state["network"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.history = [Epoch(**epoch) for epoch in state["history"]]

    @property
    def _stage(self) -> Stage:
        return self._schedule.stages[self.position.stage]

    def _stage_recipe(self) -> Preprocessing:
        height, width = (round(side * self._stage.size) for side in self._recipe.size)
        return replace(self._recipe, size=(height, width))

    def _untrained(self, width: float) -> nn.Module:
        torch.manual_seed(self._seed)
        network = self._build(width)
        add_batch_norm(network)
        return network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _widened(self, width: float) -> nn.Module:
        wide = self._untrained(width)
        embed(self._network, wide)
        return wide

    def _adopt(self, network: nn.Module) -> None:
        self._network, weights = network, list(network.parameters())
        self._optimizers = (
            ConvMuon([w for w in weights if w.ndim == 4], _CONVOLUTION_RATE, momentum=0.9),
            torch.optim.AdamW([w for w in weights if w.ndim != 4], _OTHER_RATE, weight_decay=0.02),
        )

    def _step(self) -> None:
        at, width = self.position, self._stage.width
        at.stage = self._schedule.stage_index(at.progress)
        if self._stage.width != width:
            self._adopt(self._widened(self._stage.width))
        # Randomness follows from the seed and the step alone, so a resumed run equals an unbroken one.
        epoch, index = divmod(at.step, self._steps_per_epoch)
        order = np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._data))
        batch = self._data.select(order[index * self._batch : (index + 1) * self._batch])
        rng = np.random.default_rng([self._seed, 1, at.step])
        images = augment(batch.tensor(self._stage_recipe()), rng, self._flip, self._stage.erase)
        self._network.train()
        loss = self._loss(self._forward(images), batch)
        if not torch.isfinite(loss):
            raise FmxError(f"training diverged at step {at.step}; try another --seed")
        self._network.zero_grad()
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * self._schedule.learning_rate_factor(at.progress)
            optimizer.step()
        at.losses.append(loss.item())

    def _forward(self, images: np.ndarray) -> Tensor:
        with self._autocast:
            return self._network(torch.from_numpy(images).to(self._device, memory_format=torch.channels_last)).float()

    def _loss(self, logits: Tensor, batch: Dataset) -> Tensor:
        terms = []
        if batch.targets is not None:
            targets = torch.from_numpy(batch.targets).to(self._device)
            terms.append(cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING))
        if self._teacher is not None:
            soft_targets = (torch.from_numpy(self._teacher(batch)).to(self._device) / _TEMPERATURE).softmax(1)
            terms.append(_TEMPERATURE * cross_entropy(logits / _TEMPERATURE, soft_targets))
        return torch.stack(terms).mean()

    @torch.no_grad()
    def _validate(self, validation: Dataset) -> float:
        """Return top-1 against the labels or, without any, against the teacher."""
        self._network.eval()
        right, recipe = 0, self._stage_recipe()
        for batch in validation.batches(self._batch):
            expected = (
                batch.targets if batch.targets is not None or not self._teacher else self._teacher(batch).argmax(1)
            )
            right += int((self._forward(batch.tensor(recipe)).argmax(1).cpu().numpy() == expected).sum())
        return right / len(validation)
