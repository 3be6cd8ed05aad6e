"""Time to the first answer, and peak memory, measured in a process of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from fmx.core.errors import FmxError
from fmx.runtime.engines.devices import open_session
from fmx.runtime.engines.session import Session
from fmx.runtime.model_file import ModelFile


def cold_start(session: Session, batch: int) -> tuple[float, float | None]:
    """Return the milliseconds from launching Python to the first batch's answer, and the peak megabytes."""
    model = session.model
    arguments = [os.fspath(model.path), session.device, session.threads, batch, *model.input_shape]
    started = time.perf_counter()
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        assert child.stdout is not None
        answer = child.stdout.readline()
        elapsed = time.perf_counter() - started
    if not answer:
        raise FmxError(f"{model.path} does not run in a fresh process at batch {batch}")
    return 1000 * elapsed, float(answer) or None


def peak_megabytes() -> float:
    """Return this process's peak resident memory, or 0 where the system does not say."""
    if sys.platform == "linux":  # ru_maxrss would include the parent's
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return 0.0


if __name__ == "__main__":
    import numpy as np

    path, device, threads, *shape = sys.argv[1:]
    open_session(ModelFile.read(path), device, int(threads)).run(np.zeros([int(size) for size in shape], np.float32))
    print(peak_megabytes(), flush=True)
