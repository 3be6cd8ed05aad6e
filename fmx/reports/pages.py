"""Self-contained HTML pages: no scripts, and nothing fetched."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fmx.core.files import StrPath, write_atomically
from fmx.core.statistics import reliability
from fmx.profiler.measurement import Measurement
from fmx.reports.charts import lay_out
from fmx.reports.rendering import render
from fmx.runtime.evaluation import Comparison, Evaluation

_MATRIX_CLASSES = 40


def write_page(path: StrPath, template: str, /, **values: object) -> None:
    write_atomically(path, render(template, **values).encode(errors="backslashreplace"))


def write_evaluation_page(path: StrPath, results: Sequence[Evaluation], comparisons: Sequence[Comparison]) -> None:
    reliabilities, coverages = {}, {}
    for result in (each for each in results if each.calibration_error is not None):
        confidences, rights = result.confidences_and_rights
        reliabilities[result.model] = [(100 * x, 100 * y) for x, y, _ in reliability(confidences, rights)]
        running = np.cumsum(rights[np.argsort(-confidences, kind="stable")])
        counts = np.unique(np.ceil(np.linspace(0.02, 1, 50) * len(rights)).astype(int))
        coverages[result.model] = [(100 * n / len(rights), 100 * running[n - 1] / n) for n in counts]
    write_page(
        path,
        "evaluation.html",
        results=[(result, *_matrix_axes(result)) for result in results],
        comparisons=comparisons,
        reliability=reliabilities and lay_out(reliabilities | {"perfect": [(0, 0), (100, 100)]}),
        coverage=coverages and lay_out(coverages, from_zero=False),
    )


def _matrix_axes(result: Evaluation) -> tuple[list[int], list[int]]:
    """Return the rows and the columns. Of many classes, it keeps the commonest mistakes, each with its answer."""
    if len(result.labels) <= _MATRIX_CLASSES:
        return sorted({actual for actual, _ in result.confusion}), list(range(len(result.labels)))
    mistakes = [(actual, answer) for (actual, answer), _ in result.confusion.most_common() if actual != answer]
    shown = mistakes[: _MATRIX_CLASSES // 2]
    return sorted({actual for actual, _ in shown}), sorted({index for pair in shown for index in pair})


def write_profile_page(path: StrPath, measurements: Sequence[Measurement]) -> None:
    throughput, latency = defaultdict(list), {}
    for each in sorted(measurements, key=lambda each: each.batch):
        name = f"{each.model}, {each.provider.removesuffix('ExecutionProvider')}, {each.threads} threads"
        throughput[name].append((each.batch, each.images_per_second))
        percents = np.linspace(0, 100, 51)
        latency[f"{name}, batch {each.batch}"] = list(
            zip(np.percentile(each.samples_ms, percents), percents, strict=True)
        )
    charts = {"throughput": lay_out(throughput, log_x=True), "latency": lay_out(latency, log_x=True)}
    write_page(path, "profile.html", measurements=measurements, **charts)
