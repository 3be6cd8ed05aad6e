"""The candidates of a search, as records, a table and a page."""

from fmx.core.files import StrPath
from fmx.optimizer.search import Optimization
from fmx.reports.charts import lay_out
from fmx.reports.pages import write_page

# Record field -> heading and format.
_COLUMNS = {
    "name": ("Candidate", "{}"),
    "ms": ("ms", "{:.2f}"),
    "speedup": ("Speed", "{:.2f}x"),
    "top1": ("Top-1", "{:.2%}"),
    "changed": ("Changed", "{:.2%}"),
    "expected_drop": ("Expected drop", "{:.2f}"),
    "confirmed_drop": ("Confirmed drop", "{:.2f}"),
    "verdict": ("", "{}"),
}
HEADINGS = [heading for heading, _ in _COLUMNS.values()]


def candidate_records(result: Optimization) -> list[dict[str, object]]:
    """Accuracy is on the choice pictures, except for `confirmed_drop`."""
    records: list[dict[str, object]] = []
    for each in result.candidates:
        confirmed = each.confirmation
        records.append(
            {
                "name": each.name,
                "ms": each.ms,
                "speedup": result.speedup(each),
                "top1": None if each.choice.top1 is None else each.choice.top1 / 100,
                "changed": each.choice.changed / 100,
                "expected_drop": each.expected_drop,
                "confirmed_drop": confirmed and (confirmed.changed if confirmed.drop is None else confirmed.drop),
                "verdict": each.verdict,
            }
        )
    return records


def candidate_rows(result: Optimization) -> list[list[str]]:
    return [
        ["" if record[field] is None else form.format(record[field]) for field, (_, form) in _COLUMNS.items()]
        for record in candidate_records(result)
    ]


def write_optimization_page(path: StrPath, result: Optimization) -> None:
    points = {each.name: [(speed, each.expected_drop)] for each in result.candidates if (speed := result.speedup(each))}
    table = {"headings": HEADINGS, "rows": candidate_rows(result), "chart": lay_out(points) if points else None}
    write_page(path, "optimization.html", **table, path=result.path, max_drop=result.max_drop)
