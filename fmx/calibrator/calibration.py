"""`fmx calibrate`: fit a temperature, add the `unknown` output, and score the file that results."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fmx.calibrator.pictures import gather_pictures
from fmx.calibrator.unknown_output import UnknownOutput
from fmx.core.card import Calibration, Card, Task
from fmx.core.errors import FmxError, ModelError
from fmx.core.files import ARTIFACTS, StrPath, claim, write_atomically
from fmx.core.progress import log, progress_bar, silenced
from fmx.core.statistics import calibration_error
from fmx.data.datasets import Dataset
from fmx.data.labels import Labels
from fmx.data.recipes import Recipe
from fmx.graph import graphs
from fmx.graph.packing import pack, unpack
from fmx.graph.staging import drop_second_output
from fmx.optimizer.temperature import fitted_sharpness
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.model_file import ModelFile
from fmx.runtime.scoring import Scoring

_MOST_SHARPENING = 30
_MEMORISED = 0.99  # accuracy, on pictures that may have been trained on


@dataclass(frozen=True)
class Check:
    """The finished file on some pictures. The errors are expected calibration errors, and need labels."""

    origin: str
    images: int
    kept: float  # the share that is not unknown
    error_before: float | None
    error_after: float | None

    @property
    def figures(self) -> dict[str, object]:
        """A card holds no local path."""
        return {name: value for name, value in asdict(self).items() if name != "origin"}

    def __str__(self) -> str:
        errors = f"; calibration error {self.error_before:.1%} -> {self.error_after:.1%}" if self.error_after else ""
        return f"{self.images} pictures of {self.origin}: {self.kept:.1%} kept{errors}"


@dataclass(frozen=True)
class Calibrated:
    path: Path
    card: Card
    temperature: float
    fitted: Check
    test: Check | None


def calibrate(
    model: StrPath | None,
    data: StrPath,
    output: StrPath | None = None,
    *,
    keep: float = 95,
    threads: int | None = None,
    labels: Labels | None = None,
    preprocessing: Recipe | None = None,
    task: Task | None = None,
) -> Calibrated:
    """Write a file that takes `keep` percent of pictures like these as known, by default to NAME.calibrated.onnx."""
    if not 1 <= keep <= 100:
        raise FmxError(f"the share to keep is a percent, from 1 to 100, not {keep}")
    file = described(ModelFile.read(model), labels, preprocessing, task)
    path = Path(output or (file.path if model else ARTIFACTS / file.path.name).with_suffix(".calibrated.onnx"))
    with claim(path, inputs=[file.path, labels if isinstance(labels, str | Path) else None]):
        graph = unpack(file)
        drop_second_output(graph)
        with silenced():
            original = Classifier(file, "cpu", threads)
        typical, unseen, is_unseen, test = gather_pictures(data, original)
        maker = UnknownOutput(graphs.tidy(graph), replace(original.card, calibration=None), path, threads)
        with progress_bar("Calibrating", 3) as advance:
            measures = maker.measures(typical, unseen)
            advance(2)
            outputs = maker.run(maker.file(Calibration(temperature=1, keep=keep), measures), unseen)
            if not np.isfinite(outputs).all():
                raise ModelError(file.path, "gives NaN or infinite scores; its weights are broken")
            # One more picture, of the same kind, would rank among these at random.
            threshold = np.sort(outputs[:, -1])[min(len(unseen), math.ceil(keep / 100 * (len(unseen) + 1))) - 1]
            temperature = _temperature(original.scoring, outputs[:, :-1], unseen.targets, is_unseen)
            calibration = Calibration(temperature=temperature, keep=keep)
            result = maker.file(calibration, measures, float(threshold) + 1e-4, maker.empty_frames(typical))
            fitted = _check(result, maker.run(result, unseen), unseen)
            tested = _check(result, maker.run(result, test), test) if test else None
            advance(1)
        assert result.card is not None
        record = {"fitted": fitted.figures, "test": tested and tested.figures}
        steps = (*(step for step in result.card.steps if step != "calibrate"), "calibrate")
        card = replace(result.card, steps=steps, measured=result.card.measured | {"calibrate": record})
        write_atomically(path, pack(graphs.deserialize(result.content), card, path).content)
    return Calibrated(path, card, temperature, fitted, tested)


def _temperature(scoring: Scoring, outputs: np.ndarray, targets: np.ndarray | None, is_unseen: bool) -> float:
    if targets is None:
        log.warning("the pictures have no labels, so the confidences stay as they are")
        return 1.0
    logits = scoring.logits(outputs)
    temperature = 1 / fitted_sharpness(scoring, logits, targets, _MOST_SHARPENING)
    mistakes = np.sum(scoring.answers(logits) != targets)
    # With no mistake to hold it back, the fit would call every answer certain.
    is_flattering = not mistakes or (not is_unseen and mistakes < (1 - _MEMORISED) * len(targets))
    return max(temperature, 1.0) if is_flattering else temperature


def _check(file: ModelFile, outputs: np.ndarray, pictures: Dataset) -> Check:
    after, errors = Scoring.of(file), list[float | None]()
    for scoring in (Scoring(after.task, after.activation), after):
        sure = scoring.confidences(outputs[:, :-1])
        if pictures.targets is None:
            errors.append(None)
        elif scoring.is_multi_label:
            errors.append(calibration_error(sure.ravel(), pictures.targets.ravel()))
        else:
            errors.append(calibration_error(sure.max(axis=1), sure.argmax(axis=1) == pictures.targets))
    return Check(pictures.origin, len(pictures), float(np.mean(outputs[:, -1] <= 0)), *errors)
