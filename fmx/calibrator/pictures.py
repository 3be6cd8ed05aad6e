"""Which pictures show `calibrate` what is typical, and which set its two numbers."""

from typing import NamedTuple

from fmx.core.errors import FmxError
from fmx.core.files import StrPath
from fmx.core.progress import log
from fmx.data.data_folders import DataFolder
from fmx.data.datasets import Dataset
from fmx.data.duplicates import distinct
from fmx.data.validation import split_validation
from fmx.runtime.classifier import Classifier

_FEWEST, _MOST = 20, 4000


class Pictures(NamedTuple):
    typical: Dataset
    unseen: Dataset  # by the fit to the typical ones
    is_unseen: bool  # by the model too, for all that can be told
    test: Dataset | None


def gather_pictures(data: StrPath, model: Classifier) -> Pictures:
    folder = DataFolder(data, model.scoring.is_multi_label)

    def usable(pictures: Dataset) -> Dataset:
        drawn = pictures.matched_to(model.card, model.answers).shuffled().select(slice(_MOST))
        return distinct(drawn).readable().remembering()

    typical, unseen, test = folder.training(), folder.held_out("val"), folder.held_out("test")
    if unseen is None or len(unseen) < _FEWEST:
        typical, unseen = _as_training_split(typical, model) or (typical, None)
    is_unseen = unseen is not None
    if unseen is None:
        log.warning(f"{data} has no val split; if the model trained on these pictures, it stays too sure of others")
        everything = usable(typical)
        typical, unseen = everything.select(slice(0, None, 2)), everything.select(slice(1, None, 2))
    else:
        typical, unseen = usable(typical), usable(unseen)
    if min(len(typical), len(unseen)) < _FEWEST:
        raise FmxError(
            f"calibrate needs at least {2 * _FEWEST} different pictures, and there are {len(typical) + len(unseen)}"
        )
    return Pictures(typical, unseen, is_unseen, usable(test) if test else None)


def _as_training_split(pictures: Dataset, model: Classifier) -> tuple[Dataset, Dataset] | None:
    """Return the split that `fmx train` made, if this seems to be its data."""
    run = model.card.measured.get("train")
    if not isinstance(run, dict) or run.get("validation_images", 0) < _FEWEST or len(pictures) < 10 * _FEWEST:
        return None
    training, validation = split_validation(pictures.readable(), run.get("seed", 0))
    return (training, validation) if len(validation) == run["validation_images"] else None
