"""The time and peak memory of a whole command."""

import subprocess
import sys

# A child inherits its parent's peak, so a small go-between starts it.
GO_BETWEEN = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seconds_and_megabytes(command, log=subprocess.DEVNULL):
    output = subprocess.run(
        [sys.executable, "-c", GO_BETWEEN, *command], check=True, stdout=subprocess.PIPE, stderr=log
    ).stdout
    seconds, kibibytes = map(float, output.split())
    return seconds, round(kibibytes * 1024 / 1e6)
