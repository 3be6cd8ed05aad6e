"""The `fmx` command, and the one place where errors become messages and exit statuses."""

import logging
import os
import signal
import sys

import click

from fmx.cli import calibrate, doctor, evaluate, export, infer, inspect, optimize, package, profile, serve, train
from fmx.cli.process import Terminated, admit_large_pictures, collect_garbage_less_often
from fmx.core.errors import FmxError, first_line
from fmx.core.extras import explain_missing_extra
from fmx.core.progress import log_to_stderr, note


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fmx")
def cli() -> None:
    """Turn a PyTorch image classifier into one verified, fast ONNX file, and run it without PyTorch."""


for command in (
    export.export, export.verify, inspect.inspect, optimize.optimize, calibrate.calibrate, infer.infer,
    evaluate.evaluate, profile.profile, serve.serve, package.package, train.train, train.distill, doctor.doctor,
):  # fmt: skip
    cli.add_command(command)


def run(arguments: list[str] | None = None) -> int:
    """With no `arguments`, click reads the command line itself, and expands wildcards where Windows' shells do not."""
    log_to_stderr(logging.INFO)
    try:
        with explain_missing_extra():
            status = cli.main(arguments, "fmx", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        note(f"error: {_explained(error)}")
        return 2
    except (click.Abort, KeyboardInterrupt):
        note("interrupted")
        return 130
    except Terminated:
        note("terminated")
        return 143
    except FmxError as error:
        note(f"error: {error}")
    except MemoryError:
        note("error: out of memory; use a smaller batch or input")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
    except OSError as error:
        note(f"error: {f'{error.filename}: ' if error.filename else ''}{first_line(error)}")
    return 1


def _explained(error: click.UsageError) -> str:
    message, command = error.format_message(), error.ctx.command_path if error.ctx else "fmx"
    if message.startswith("Got unexpected extra argument"):
        message += ". A model goes after -m." if ".onnx" in message else "."
    return f"{message} See {command} --help."


def _terminate(*_: object) -> None:
    raise Terminated


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    collect_garbage_less_often()
    admit_large_pictures()
    sys.exit(run())
