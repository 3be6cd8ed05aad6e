"""Self-contained HTML pages: no scripts, and nothing fetched."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import jinja2
import numpy as np

from fmx.core.files import StrPath, write_atomically
from fmx.profiler.layers import by_block
from fmx.profiler.measurement import Measurement
from fmx.reports.charts import lay_out
from fmx.reports.pictures import data_url
from fmx.runtime.evaluation import Evaluation

_MATRIX_CLASSES = 40


def write_page(path: StrPath, template: str, /, **values: object) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    environment.filters |= {"percent": "{:.2%}".format, "data_url": data_url, "by_block": by_block}
    write_atomically(path, environment.get_template(template).render(values).encode(errors="backslashreplace"))


def write_evaluation_page(path: StrPath, result: Evaluation) -> None:
    """A matrix of many classes is unreadable, so it keeps those most involved in mistakes."""
    involvement: Counter[int] = Counter()
    for (actual, predicted), count in result.confusion.items():
        involvement.update(dict.fromkeys((actual, predicted), count * (actual != predicted)))
    classes = sorted(index for index, _ in involvement.most_common(_MATRIX_CLASSES))
    write_page(path, "evaluation.html", result=result, classes=classes, partial=len(involvement) > len(classes))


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
