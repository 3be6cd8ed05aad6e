"""The result of a search, as records, as a table with a summary, and as a page that shows the same."""

from fmx.core.files import StrPath
from fmx.optimizer.budget import Loss
from fmx.optimizer.results import Optimization
from fmx.reports.charts import lay_out
from fmx.reports.pages import write_page

# Record field -> heading and format.
_COLUMNS = {
    "name": ("Candidate", "{}"),
    "ms": ("Mean ms", "{:.2f}"),
    "slowest_ms": ("Slowest ms", "{:.2f}"),
    "speedup": ("Speed", "{:.2f}x"),
    "changed": ("Answers changed", "{:.2%}"),
    "expected_drop": ("Forecast loss, points", "{:.2f}"),
    "charged": ("Charged, points", "{:.2f}"),
    "verdict": ("", "{}"),
}
HEADINGS = [heading for heading, _ in _COLUMNS.values()]
_CHARTED_BUDGETS = 6


def candidate_records(result: Optimization) -> list[dict[str, object]]:
    """Accuracy is on the choice pictures, except for `confirmed_drop` and `charged`."""
    return [
        {
            "name": each.name,
            "ms": each.ms,
            "slowest_ms": each.slowest_ms,
            "speedup": result.speedup(each),
            "top1": None if each.choice.top1 is None else each.choice.top1 / 100,
            "changed": each.choice.changed / 100,
            "expected_drop": each.expected_drop,
            "confirmed_drop": each.confirmation and _counted(each.confirmation),
            "charged": each.charge,
            "verdict": each.verdict,
        }
        for each in result.candidates
    ]


def candidate_rows(result: Optimization) -> list[list[str]]:
    return [
        ["" if record[field] is None else form.format(record[field]) for field, (_, form) in _COLUMNS.items()]
        for record in candidate_records(result)
    ]


def summary(result: Optimization) -> list[str]:
    original, chosen, confirmed = result.candidates[0], result.chosen, result.chosen.confirmation
    assert confirmed is not None
    speed = "speed not measured"
    if speedup := result.speedup(chosen):
        speed = f"{original.ms:.2f} -> {chosen.ms:.2f} ms a picture ({speedup:.2f}x)"
        speed += f", and {chosen.slowest_ms:.2f} ms for the slowest" if result.card.second_stage else ""
    lines = [
        f"Changed answers and forecasts are from {chosen.choice.images} training pictures of {result.choice_origin}.",
        "The charge is the loss on the pictures that confirm, with an allowance for chance.",
        f"Chose {chosen.name}: {speed}.",
        f"Confirmed on {confirmed.images} pictures of {result.confirmation_origin}: {_described(confirmed)}.",
    ]
    if not result.is_held_out:
        lines.append(
            f"The model may have trained on those, so that accuracy flatters it, and the loss was charged "
            f"{confirmed.doubt:.1f} times over. A val split or --confirm-data gives a true figure."
        )
    if result.test:
        lines.append(
            f"Scored once on {result.test.images} pictures of {result.test_origin}: {_described(result.test)}."
        )
    return lines + result.advice


def write_optimization_page(path: StrPath, result: Optimization) -> None:
    top = _CHARTED_BUDGETS * (result.max_drop or 1)
    timed = [(each, speed) for each in result.candidates if (speed := result.speedup(each))]
    points = {each.name: [(speed, min(each.expected_drop, top))] for each, speed in timed}
    budget = {"budget": [(0, result.max_drop), (max((speed for _, speed in timed), default=0), result.max_drop)]}
    write_page(
        path,
        "optimization.html",
        headings=HEADINGS,
        rows=candidate_rows(result),
        chart=lay_out(points | budget) if points else None,
        summary=summary(result),
        result=result,
        top=top,
    )


def _counted(loss: Loss) -> float:
    return loss.changed if loss.drop is None else loss.drop


def _described(loss: Loss) -> str:
    interval = "95% interval {:.2f} to {:.2f}".format(*loss.interval)
    if loss.drop is None:
        return f"{loss.changed:.2f}% of answers changed ({interval})"
    top1 = f"top-1 {loss.original_top1:.2f}% -> {loss.top1:.2f}%"
    return f"{top1}, a loss of {loss.drop:.2f} points ({interval}); {loss.changed:.2f}% of answers changed"
