"""fmx export and fmx verify."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.cli.output import emit, say, say_trtexec, table

_checkpoint = click.argument("checkpoint", type=options.PATH, required=False)
_spec = options.bundle(
    "spec",
    arch=click.option("--arch", help="googlenet, resnet, torchvision:NAME, timm:NAME or FILE.py:CALLABLE."),
    labels=options.labels,
    task=options.task,
    weights=click.option("--weights", metavar="KEY", help="Which set to take, if the checkpoint has several."),
    trust_pickle=click.option("--trust-pickle", is_flag=True, help="Load pickled objects, which can run code."),
)
_arch_options = options.bundle(
    "arch_options",
    padding=click.option(
        "--padding", type=click.IntRange(0, 3), help="googlenet: the padding of block2's 3x3 convolution."
    ),
    transform_input=click.option(
        "--transform-input/--no-transform-input",
        default=None,
        help="torchvision's GoogLeNet and Inception v3: as in training.",
    ),
)


@click.command()
@_checkpoint
@_spec
@_arch_options
@options.preprocessing
@options.data("verify on them, and check accuracy.")
@options.target
@options.output("artifacts/model.onnx")
@options.as_json
def export(
    checkpoint: Path | None,
    spec: dict[str, Any],
    arch_options: dict[str, Any],
    preprocessing: dict[str, Any],
    output: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Export, simplify, verify, and only then write.

    CHECKPOINT may be a Hugging Face folder. With none, export artifacts/model.pth; or the bundled GoogLeNet, if
    that folder has no checkpoint.
    """
    from fmx.export.exporter import export_checkpoint
    from fmx.models.architectures import ModelSpec
    from fmx.runtime.model_file import DEFAULT_MODEL

    model_spec = ModelSpec(**spec, options=arch_options, preprocessing=preprocessing)
    result = export_checkpoint(checkpoint, output or DEFAULT_MODEL, model_spec, **settings)
    if as_json:
        emit({"model": result.path, **asdict(result.parity), "passes": [asdict(report) for report in result.passes]})
        return
    rows = [
        (each.name, "" if each.applied is None else each.applied, each.nodes_before, each.nodes_after)
        for each in result.passes
    ]
    table(("Pass", "Applied", "Nodes before", "Nodes after"), rows)
    for report in result.passes:
        for reason, places in report.declined.items():
            say(f"{report.name} declined in {places} place(s): {reason}")
    say(f"Verified: {result.parity}")
    say(f"Wrote {result.path} ({result.path.stat().st_size / 1e6:.1f} MB)")
    say_trtexec(result.path)


@click.command()
@_checkpoint
@options.exported_model
@_spec
@_arch_options
@options.preprocessing
@options.data("the real pictures to compare on.")
@options.device
@options.threads
@options.as_json
def verify(
    checkpoint: Path | None,
    model: Path,
    spec: dict[str, Any],
    arch_options: dict[str, Any],
    preprocessing: dict[str, Any],
    as_json: bool,
    **settings: Any,
) -> int:
    """Compare a model file with PyTorch, and name the first layer that diverges."""
    from fmx.export import exporter

    model_spec = exporter.ModelSpec(**spec, options=arch_options, preprocessing=preprocessing)
    parity = exporter.verify(checkpoint, model, model_spec, **settings)
    if as_json:
        emit({"model": model, **asdict(parity)})
    else:
        say(f"{'Passed' if parity.passed else 'Failed'}: {parity}")
    return int(not parity.passed)
