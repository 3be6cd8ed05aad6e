"""fmx inspect."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from fmx.cli import options
from fmx.cli.output import emit, say, say_trtexec, shape, table
from fmx.core.errors import some

if TYPE_CHECKING:
    from fmx.graph.inspection import Inspection


@click.command()
@options.model
@options.as_json
def inspect(model: Path | None, as_json: bool) -> None:
    """Show the card, and each layer's output shape, parameters and FLOPs."""
    from fmx.graph import inspection

    result = inspection.inspect(model)
    if as_json:
        layers = [{k: v for k, v in msgspec.structs.asdict(each).items() if k != "aliases"} for each in result.layers]
        totals = {"parameters": result.parameters, "flops": result.flops, "size_bytes": result.size_bytes}
        blocks = [asdict(block) for block in result.blocks]
        emit(
            {
                "model": result.model,
                "card": msgspec.to_builtins(result.card),
                **totals,
                "layers": layers,
                "blocks": blocks,
            }
        )
        return
    table(("Layer", "Operator", "Output", "Parameters", "FLOPs"), _rows(result), text_columns=3)
    size = f"{result.size_bytes / 1e6:.1f} MB"
    say(f"{result.model}: {result.parameters:,} parameters, {result.flops / 1e9:.3g} GFLOP, {size}")
    if (card := result.card) is None:
        say("It has no fmx card.")
        return
    if stage := card.second_stage:
        first, second = (result.flops - result.second_stage_flops) / 1e9, result.second_stage_flops / 1e9
        say(f"Two stages: {first:.3g} GFLOP each, and {second:.3g} more for the {stage.share:.0%} that go on")
    say(f"Labels: {some(card.labels, 10)}")
    say(f"Preprocessing: {card.preprocessing}")
    say(f"Scores: {card.task}, {'logits' if card.activation in (None, 'none') else f'after {card.activation}'}")
    if calibration := card.calibration:
        say(
            f"Calibrated: temperature {calibration.temperature:.3g}; it keeps {calibration.keep:g}% of its own pictures"
        )
    say(f"Source: {card.source.architecture} {card.source.options or ''} {card.source.sha256}")
    say(f"Steps: {', '.join(card.steps)}; {card.precision} for {card.target}")
    for step, figures in card.measured.items():
        say(f"Measured by {step}: {msgspec.json.encode(figures).decode()}")
    say_trtexec(result.model)


def _rows(result: "Inspection") -> Iterator[Sequence[object] | None]:
    blocks, current = {block.join: block for block in result.blocks}, ""
    for layer in result.layers:
        if layer.block != current:
            yield None
        current, indent = layer.block, "  " if layer.block else ""
        counts = (f"{count:,}" if count else "" for count in (layer.parameters, layer.flops))
        yield indent + layer.name, layer.op, shape(layer.shape), *counts
        if block := blocks.get(layer.name):
            joined = (" | " if block.kind == "concat" else " + ").join(map(shape, block.branches))
            yield block.name, block.kind, f"{joined} -> {shape(block.shape)}", "", ""
