"""fmx package."""

from dataclasses import asdict
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, say


@click.command()
@options.model
@options.once("-o", "--output", type=options.PATH, metavar="DIR", help="Folder to write.  [default: artifacts/package]")
@options.data("to check the package on.  [default: pictures made for it]")
@options.labels
@options.task
@options.preprocessing
@options.as_json
def package(as_json: bool, **settings: Any) -> None:
    """Write a folder that an app or a browser can use with ONNX Runtime alone."""
    from fmx.export.packaging import packager

    result = packager.package(**settings)
    if as_json:
        emit(asdict(result))
    else:
        say(f"It agrees with fmx infer on {result.agreement:.2%} of {result.images} pictures.")
        say(f"Wrote {result.path}. Start at its README.md.")
