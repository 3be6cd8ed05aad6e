"""fmx serve."""

import os
from pathlib import Path
from typing import Any

import click

from fmx.cli import options
from fmx.server.limits import Limits

_limits = options.bundle(
    "limits",
    body_bytes=click.option(
        "--max-body",
        "body_bytes",
        type=options.POSITIVE,
        default=Limits.body_bytes,
        show_default=True,
        help="Bytes in a request.",
    ),
    pixels=click.option(
        "--max-pixels",
        "pixels",
        type=options.POSITIVE,
        default=Limits.pixels,
        show_default=True,
        help="Pixels in a picture.",
    ),
    batch=click.option(
        "--max-batch",
        "batch",
        type=options.POSITIVE,
        default=Limits.batch,
        show_default=True,
        help="Pictures in a tensor.",
    ),
    queue=click.option(
        "--max-queue",
        "queue",
        type=options.POSITIVE,
        default=Limits.queue,
        show_default=True,
        help="Requests waiting or running.",
    ),
    patience_seconds=click.option(
        "--patience",
        "patience_seconds",
        type=options.ABOVE_ZERO,
        default=Limits.patience_seconds,
        show_default=True,
        help="Seconds to wait for a stalled client.",
    ),
)


@click.command()
@options.models("Repeat it to serve several, each under its file's stem.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", help="Require 'Authorization: Bearer KEY'.  [default: $FMX_API_KEY]")
@click.option("--allow-anonymous", is_flag=True, help="Serve other machines with no API key.")
@click.option(
    "--workers",
    type=click.IntRange(1, options.MAX_THREADS),
    help="Processes.  [default: one for each core; 1 on a GPU]",
)
@click.option("--cors", multiple=True, metavar="ORIGIN", help="Let pages from this origin, or from *, call the server.")
@_limits
@options.labels
@options.task
@options.preprocessing
@options.device
@options.threads
def serve(models: tuple[Path | None, ...], api_key: str | None, limits: dict[str, Any], **settings: Any) -> None:
    """Serve models over HTTP: /predict, the Open Inference Protocol, and a page to try them. SIGHUP reloads them."""
    from fmx.server import listener

    api_key = os.environ.get("FMX_API_KEY") if api_key is None else api_key  # click would take an empty one as unset
    listener.serve(models, api_key=api_key, limits=Limits(**limits), owns_process=True, **settings)
