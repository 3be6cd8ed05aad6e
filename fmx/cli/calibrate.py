"""fmx calibrate."""

from dataclasses import asdict
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, say


@click.command()
@options.model
@options.data("the model's own kind of pictures, with a val split if there is one.", required=True)
@click.option(
    "--keep", type=options.Percent(), default=95, show_default=True, help="Of such pictures, how many are not unknown."
)
@options.output("MODEL.calibrated.onnx")
@options.labels
@options.task
@options.preprocessing
@options.threads
@options.as_json
def calibrate(as_json: bool, **settings: Any) -> None:
    """Make confidences honest, and teach the file which pictures are unknown to it."""
    from fmx.calibrator import calibration

    result = calibration.calibrate(**settings)
    if as_json:
        checks = {"fitted": asdict(result.fitted), "test": result.test and asdict(result.test)}
        emit({"model": result.path, "temperature": result.temperature, **checks})
        return
    say(f"Fitted a temperature of {result.temperature:.3g}, and the limit for unknown, to {result.fitted}.")
    if result.test:
        say(f"Scored once on {result.test}.")
    say(f"Wrote {result.path}")
