import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import click

from fmx.core.files import write_atomically

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SUITES = (
    "flowers",
    "budget",
    "memorisation",
    "calibration",
    "export",
    "googlenet",
    "bundled",
    "zoo",
    "startup",
    "folders",
    "video",
    "scaling",
    "serving",
    "requests",
    "soak",
    "gpu",
)
NEEDS = {
    "flowers": "fine_tuned",
    "budget": "fine_tuned",
    "memorisation": "fine_tuned",
    "calibration": "photos",
    "folders": "fine_tuned",
    "video": "fine_tuned",
    "serving": "fine_tuned",
    "googlenet": "checkpoint",
    "zoo": "photos",
    "requests": "fine_tuned",
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES))
@click.option(
    "--data", type=Path, default="/usr/share/datasets/fashion-mnist", show_default=True, help="Fashion-MNIST."
)
@click.option("--checkpoint", type=Path, help="A GoogLeNet checkpoint.  [default: the bundled one]")
@click.option("--photos", type=Path, help="Labelled ImageNet photos, for the zoo.")
@click.option("--flowers", type=Path, help="Photos in train, val and test folders.")
@click.option("--fine-tuned", type=Path, help="Checkpoints for those, each named TIMM_NAME.safetensors.")
@click.option("--work", type=Path, default="artifacts/benchmarks", show_default=True, help="Models here are reused.")
def main(suites, **settings):
    """Run SUITES (by default all that need no GPU) on a quiet machine."""
    settings["work"].mkdir(parents=True, exist_ok=True)
    missing = {suite: option for suite, option in NEEDS.items() if not settings[option]}
    for suite in suites or [name for name in SUITES[:-1] if name not in missing]:
        if suite in missing:
            raise click.UsageError(f"{suite} needs --{missing[suite].replace('_', '-')}")
        rows = import_module(f"benchmarks.{suite}").run(SimpleNamespace(**settings))
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
        table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        print(table, flush=True)
        before, after = re.split(f"(?s)(?<=<!-- {suite} -->\n).*?(?=<!-- end -->)", PAGE.read_text(), maxsplit=1)
        write_atomically(PAGE, (before + table + after).encode())


main()
