"""fmx optimize."""

import shlex
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, say, table
from fmx.core.files import claim


@click.command()
@options.exported_model
@options.data("to calibrate, choose and confirm on. A plain folder works too.")
@options.max_drop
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
    """Write the fastest model that keeps top-1 within the budget, with no training."""
    from fmx.optimizer import report, search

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
        speedup = result.speedup(result.chosen)
        speed = (
            f"{measured['ms_before']:.2f} -> {measured['ms_after']:.2f} ms ({speedup:.2f}x)"
            if speedup
            else "speed not measured"
        )
        accuracy = f"{measured['changed_answers']:.2f}% of answers changed"
        if measured["top1_before"] is not None:
            accuracy = f"top-1 {measured['top1_before']:.2f}% -> {measured['top1_after']:.2f}%"
        say(f"Chose {result.chosen.name}: {speed}; {accuracy} on {measured['confirmation_images']} fresh pictures")
        say(f"Wrote {result.path} ({result.path.stat().st_size / 1e6:.1f} MB). Run it with:")
        device = "" if settings["target"] == "cpu" else f" --device {settings['target']}"
        say(f"  fmx infer -m {shlex.quote(str(result.path))}{device} image.png")
