"""All that "verified" stands for: the file equals PyTorch, and on labelled pictures, both are fed what fits them."""

from dataclasses import asdict, dataclass, replace

from fmx.core.card import Card
from fmx.core.progress import silenced
from fmx.data.class_matching import are_garments
from fmx.data.data_folders import SAMPLE, DataFolder, open_dataset
from fmx.data.datasets import Dataset
from fmx.data.duplicates import distinct
from fmx.export.accuracy import Accuracy
from fmx.export.mismatches import Examiner
from fmx.export.parity import Parity, compare
from fmx.models.architectures import RECIPE_FLAGS, Loaded
from fmx.runtime.classifier import Classifier
from fmx.runtime.engines.session import Session

_MOST_PICTURES = 1000


@dataclass(frozen=True)
class Verification(Parity):
    labelled: int = 0  # how many pictures the accuracy rests on
    accuracy: float | None = None  # of the file
    accuracy_interval: tuple[float, float] | None = None
    accuracy_note: str = ""

    def __str__(self) -> str:
        return super().__str__() + (f"; {self.accuracy_note}" if self.accuracy_note else "")


def check(loaded: Loaded, session: Session, folder: DataFolder | None) -> Verification:
    """Raises if another recipe or class order clearly fits the weights better."""
    card = loaded.card
    pictures = folder.for_scoring() if folder else None
    parity = compare(loaded.module, session, pictures)
    if folder is None and card.preprocessing and card.preprocessing.garment and are_garments(card.labels):
        pictures = replace(open_dataset(SAMPLE, "train"), origin="the bundled Fashion-MNIST sample")
    if not parity.passed or pictures is None or pictures.targets is None or not card.labels:
        return Verification(**asdict(parity))

    with silenced():
        classifier = Classifier(session.model, session.device, session.threads)
    training = folder.training() if folder and folder.has_training else pictures
    has_others = training is not pictures and training.targets is not None
    pictures = _sample(pictures, card, classifier)
    if not len(pictures):
        return Verification(**asdict(parity))
    if loaded.assumed or loaded.given:
        # A setting is never chosen on test pictures where there are others.
        evidence = _sample(training, card, classifier) if has_others else pictures
        Examiner(loaded, classifier.scoring, evidence).check()

    assert pictures.targets is not None
    accuracy = Accuracy.of(classifier.answers(pictures), pictures.targets, len(card.labels), pictures.origin)
    note = f"{'every tag is right' if classifier.scoring.is_multi_label else 'top-1 is'} {accuracy}"
    if accuracy.is_chance:
        suspects = [f"--{name}" for name in ("labels", *RECIPE_FLAGS) if name in loaded.assumed]
        note += ", which is no better than chance; check the checkpoint, --arch and the data"
        note += f", and what was assumed: {', '.join(suspects)}" if suspects else ""
    return Verification(
        **asdict(replace(parity, passed=not accuracy.is_chance)),
        labelled=accuracy.count,
        accuracy=accuracy.share,
        accuracy_interval=accuracy.interval,
        accuracy_note=note,
    )


def _sample(pictures: Dataset, card: Card, classifier: Classifier) -> Dataset:
    matched = pictures.matched_to(card, classifier.answers)
    return distinct(matched.shuffled().select(slice(_MOST_PICTURES))).readable()
