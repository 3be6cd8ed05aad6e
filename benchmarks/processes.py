"""The time and peak memory of a whole command."""

import subprocess
import sys

# A child inherits its parent's peak, so a small go-between starts it.
GO_BETWEEN = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seconds_and_megabytes(command):
    output = subprocess.run([sys.executable, "-c", GO_BETWEEN, *command], check=True, capture_output=True).stdout
    seconds, kibibytes = map(float, output.split())
    return seconds, round(kibibytes * 1024 / 1e6)
