"""fmx doctor."""

from dataclasses import asdict

import click

from fmx.cli import options
from fmx.cli.output import emit, say


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Say which providers really load, why the others do not, and the cure."""
    import onnxruntime

    from fmx.core.machine import describe_machine
    from fmx.runtime.doctor import diagnose

    if not as_json:
        say(f"ONNX Runtime {onnxruntime.__version__} on {describe_machine()}")
    for each in diagnose():
        if as_json:
            emit(asdict(each))
        else:
            say(f"{each.device}: {each.problem or 'works'}")
