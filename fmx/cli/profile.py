"""fmx profile."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from fmx.cli import options
from fmx.cli.output import emit, optional, say, table
from fmx.core.files import claim
from fmx.core.progress import note

if TYPE_CHECKING:
    from fmx.profiler.measurement import Measurement
    from fmx.profiler.tuner import Tuning


@click.command()
@click.argument("models", nargs=-1, type=options.PATH)
@click.option("-m", "--model", "more_models", multiple=True, type=options.PATH, help="Another model file.")
@click.option(
    "--batch",
    type=options.Several(click.IntRange(1, 1024), "N"),
    help="Batch sizes.  [default: 1,16; with --max-latency, 1]",
)
@click.option(
    "--device",
    type=options.Several(options.DEVICES, "DEVICE"),
    default="auto",
    show_default=True,
    help="auto, cpu, openvino, cuda or tensorrt.",
)
@click.option(
    "--threads",
    type=options.Several(click.IntRange(1, options.MAX_THREADS), "N"),
    help="Thread counts.  [default: the CPUs allowed]",
)
@click.option("--seconds", type=options.ABOVE_ZERO, default=1.5, show_default=True, help="Time for each combination.")
@click.option("--image", type=options.PATH, help="Picture for the end-to-end times.  [default: a 28x28 PNG]")
@options.data("to time a file of two stages on.")
@click.option("--layers", is_flag=True, help="Add the time of each layer and block.")
@click.option(
    "--tune", is_flag=True, help="Find and save the batch size, threads and sessions with the best throughput."
)
@click.option(
    "--max-latency",
    type=options.ABOVE_ZERO,
    metavar="MS",
    help="Exit with status 1 if a p99 is longer. With --tune, the plan keeps within it.",
)
@options.html
@options.as_json
def profile(
    models: tuple[Path, ...],
    more_models: tuple[Path, ...],
    batch: tuple[int, ...] | None,
    device: tuple[str, ...],
    threads: tuple[int, ...] | None,
    seconds: float,
    image: Path | None,
    data: Path | None,
    layers: bool,
    tune: bool,
    max_latency: float | None,
    html: Path | None,
    as_json: bool,
) -> int:
    """Measure latency and throughput, with the models taking turns."""
    from fmx.profiler import measurement, tuner

    files, thread_counts = (models + more_models) or (None,), threads or (None,)
    gate = None if tune else max_latency
    click.get_current_context().with_resource(claim(html, inputs=files))
    for settings in product(files, device, thread_counts) if tune else ():
        _print_tuning(tuner.tune(*settings, max_latency, seconds / 2), as_json)
    if tune and not (html or layers):
        return 0
    measurements = measurement.profile(
        files,
        batch or ((1,) if gate else (1, 16)),
        devices=device,
        threads=thread_counts,
        seconds=seconds,
        layers=layers or bool(html),
        picture=image or measurement.SAMPLE_PICTURE,
        data=data,
    )
    if as_json:
        for each in measurements:
            emit({name: value for name, value in asdict(each).items() if name != "samples_ms"})
    else:
        _print_layers(measurements if layers else [])
        _print_measurements(measurements)
    if html:
        from fmx.reports.pages import write_profile_page

        write_profile_page(html, measurements)
    late = [each for each in measurements if gate and each.p99_ms > gate]
    for each in late:
        note(
            f"error: {each.model} has a p99 of {each.p99_ms:.2f} ms at batch {each.batch}, past --max-latency {gate:g}"
        )
    return int(bool(late))


def _print_measurements(measurements: Sequence["Measurement"]) -> None:
    speeds, stages = [], []
    for each in measurements:
        case = (each.model, each.provider.removesuffix("ExecutionProvider"), each.threads, each.batch)
        rate = f"{each.images_per_second:,.0f} +/- {each.images_per_second_spread:.0f}"
        latencies = (f"{ms:.2f}" for ms in (each.mean_ms, each.p50_ms, each.p90_ms, each.p99_ms))
        speeds.append((*case, *latencies, rate, f"{each.cold_start_ms:.0f}", optional(each.peak_memory_mb, ".0f")))
        steps = (each.decode_ms, each.preprocess_ms, each.copy_ms, each.inference_ms, each.end_to_end_ms)
        stages.append((*case, *(optional(ms, ".2f") for ms in steps)))
    case_headings = ("Model", "On", "Threads", "Batch")
    table((*case_headings, "Mean ms", "p50", "p90", "p99", "Images/s", "Cold ms", "Peak MB"), speeds, 2)
    table((*case_headings, "Decode ms", "Preprocess", "Copy", "Inference", "End to end"), stages, 2)
    say(measurements[0].machine)


def _print_layers(measurements: Sequence["Measurement"]) -> None:
    from fmx.profiler.layers import by_block

    for each in measurements:
        say(f"{each.model} on {each.provider}, {each.threads} threads, batch {each.batch}")
        total = sum(cost.ms for cost in each.layers) or 1
        for title, costs in (("Layer", each.layers), ("Block", by_block(each.layers))):
            rows = [
                (
                    c.name,
                    c.kernel,
                    f"{c.ms:.3f}",
                    f"{c.ms / total:.1%}",
                    optional(c.gflops_per_second or None, ".0f"),
                    c.mark,
                )
                for c in costs
            ]
            if rows:
                table((title, "Kernel", "ms", "Share", "GFLOP/s", ""), rows, 2)


def _print_tuning(tuning: "Tuning", as_json: bool) -> None:
    if as_json:
        emit(
            {
                "model": tuning.model,
                "provider": tuning.provider,
                **msgspec.to_builtins(tuning.best),
                "trials": msgspec.to_builtins(tuning.trials),
            }
        )
        return
    rows = [
        (
            t.plan.batch,
            t.plan.threads,
            t.plan.sessions,
            "NHWC" * t.plan.nhwc,
            f"{t.images_per_second:,.0f}",
            f"{t.p99_ms:.2f}",
            "best" * (t is tuning.best),
        )
        for t in tuning.trials
    ]
    table(("Batch", "Threads", "Sessions", "", "Images/s", "p99 ms", ""), rows, 0)
    say(f"infer, eval and serve now use the best plan for {tuning.model}. To undo that, delete {tuning.saved_to}")
