"""What a search found, with all that it measured."""

from dataclasses import dataclass
from pathlib import Path

from fmx.core.card import Card
from fmx.optimizer.budget import Loss


@dataclass(frozen=True, kw_only=True)
class Judged:
    name: str
    ms: float | None  # the mean for one picture; None where the target device is absent
    slowest_ms: float | None
    choice: Loss
    expected_drop: float  # forecast from the choice pictures
    confirmation: Loss | None
    charge: float | None  # to the budget; None if it was not tried on the pictures that confirm
    verdict: str


@dataclass(frozen=True, kw_only=True)
class Optimization:
    path: Path
    card: Card
    max_drop: float
    candidates: list[Judged]  # the original first
    chosen: Judged
    choice_origin: str
    confirmation_origin: str
    is_held_out: bool  # whether the model never trained on the confirmation pictures
    test: Loss | None
    test_origin: str | None
    advice: list[str]

    def speedup(self, candidate: Judged) -> float | None:
        original_ms = self.candidates[0].ms
        return original_ms / candidate.ms if original_ms and candidate.ms else None
