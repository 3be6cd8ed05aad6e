"""Whole commands on small and large jobs: time should follow the job, and memory should not."""

import sys

from benchmarks import subjects
from benchmarks.folders import large_jpegs, small_pngs
from benchmarks.processes import seconds_and_megabytes
from fmx.runtime.model_file import EDGE_MODEL

STREAM = "import fmx, sys; all(fmx.Classifier(sys.argv[1]).stream(fmx.find_images(sys.argv[2:])))"


def run(settings):
    def infer(model, folder):
        return [*subjects.FMX, "infer", "-m", model, folder, "--csv", settings.work / "results.csv"]

    pngs = {count: small_pngs(settings, count) for count in (1, 10_000, 100_000)}
    jpegs = {count: large_jpegs(settings, count) for count in (1, 200)}
    jobs = [("`infer`, edge", f"{n:,} small", infer(EDGE_MODEL, folder)) for n, folder in pngs.items()]
    jobs += [("`infer`, edge", f"{n} large", infer(EDGE_MODEL, folder)) for n, folder in jpegs.items()]
    for count in (10_000, 100_000):
        jobs += [("`eval`, edge", f"{count:,} small", [*subjects.FMX, "eval", "-m", EDGE_MODEL, "--data", pngs[count]])]
    jobs += [("Python `stream`, edge", "10,000 small", [sys.executable, "-c", STREAM, EDGE_MODEL, pngs[10_000]])]
    if settings.photos:
        resnet = subjects.optimized(subjects.pretrained(settings, "resnet50.a1_in1k"), settings.photos)
        jobs += [("`infer`, ResNet-50", "1 small", infer(resnet, pngs[1]))]
        jobs += [("`infer`, ResNet-50", f"{n} large", infer(resnet, folder)) for n, folder in jpegs.items()]
    measured = [(name, pictures, *seconds_and_megabytes(command)) for name, pictures, command in jobs]
    return [
        {"Command": name, "Pictures": pictures, "Seconds": f"{seconds:.2f}", "Peak MB": megabytes}
        for name, pictures, seconds, megabytes in measured
    ]
