"""fmx optimize."""

import shlex
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, say, say_trtexec, table
from fmx.cli.process import keep_freed_memory
from fmx.core.files import claim


@click.command()
@options.exported_model
@options.data("to calibrate, choose and confirm on. A plain folder works too.")
@options.max_drop
@click.option("--minutes", type=options.ABOVE_ZERO, help="Allow this much training.  [default: none]")
@options.once(
    "--confirm-data", type=options.PATH, help="Pictures that the model never trained on.  [default: the val split]"
)
@click.option(
    "--max-latency",
    type=options.ABOVE_ZERO,
    metavar="MS",
    help="For the slowest picture.  [default: the input model's time]",
)
@click.option("--one-stage", is_flag=True, help="Write no file that passes close calls on to a second network.")
@options.target
@click.option("--precision", type=click.Choice(["fp16", "int8"]), help="For --target tensorrt: try only this one.")
@click.option("--prune/--no-prune", default=True, show_default=True, help="Without pruning, only quantize.")
@options.output("MODEL.fast.onnx")
@options.labels
@options.task
@options.preprocessing
@options.threads
@options.html
@options.as_json
def optimize(html: Path | None, as_json: bool, **settings: Any) -> None:
    """Write the fastest model that keeps top-1 within the budget."""
    from fmx.optimizer import report, search

    if settings["minutes"]:
        keep_freed_memory()
    with claim(html, inputs=[settings["model"], settings["labels"]]):
        result = search.optimize(**settings)
        if html:
            report.write_optimization_page(html, result)
    measured = result.card.measured["optimize"]
    if as_json:
        summary = {"model": result.path, "chosen": result.chosen.name, "speedup": result.speedup(result.chosen)}
        emit({**summary, **measured, "candidates": report.candidate_records(result)})
    else:
        table(report.HEADINGS, report.candidate_rows(result))
        for line in report.summary(result):
            say(line)
        say(f"Wrote {result.path} ({result.path.stat().st_size / 1e6:.1f} MB). Run it with:")
        device = "" if settings["target"] in ("cpu", "arm") else f" --device {settings['target']}"
        say(f"  fmx infer -m {shlex.quote(str(result.path))}{device} image.png")
        say_trtexec(result.path)
