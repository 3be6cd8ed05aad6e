"""Training curves as a picture."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from fmx.core.files import StrPath, atomic_path
from fmx.training.trainer import Epoch


def draw_curves(history: Sequence[Epoch], path: StrPath) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves = {
        "Training loss": [point.loss for point in history],
        "Validation top-1 (%)": [100 * point.validation_top1 for point in history],
    }
    for axes, (title, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot([point.epoch for point in history], values, marker="o")
        axes.set(title=title, xlabel="Epoch")
        axes.grid(alpha=0.3)
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
