"""What this machine offers."""

import gc
import math
import os
import platform
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path


@cache
def usable_cpus() -> int:
    """Count the CPUs that this process may use. ONNX Runtime counts the host's, even in a container."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *cpu_quotas(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))])


def cpu_quotas(root: Path, membership: str) -> list[int]:
    """Return the CPU limit of each cgroup (v1 or v2) that holds this process."""
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.splitlines()]
    quotas = []
    for group in {Path(), *groups, *(parent for each in groups for parent in each.parents)}:
        v1 = root / "cpu" / group
        v2_fields = _read(root / group / "cpu.max").split()
        fields = v2_fields or [_read(v1 / "cpu.cfs_quota_us").strip(), _read(v1 / "cpu.cfs_period_us")]
        if fields[0].isdecimal():
            quotas.append(max(1, math.floor(int(fields[0]) / int(fields[1]))))
    return quotas


def release_memory() -> None:
    """Collect cycles, and hand back the free pages that glibc keeps for each thread that once needed them."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def describe_machine() -> str:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = (info.get("flags") or info.get("Features", "")).split()
    kernels = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp") if flag in flags]
    name = info.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join([f'{usable_cpus()} CPUs', *kernels])}), {platform.system()}"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables that a library reads, and put back what the host had."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def kept_signals() -> Iterator[list[int]]:
    """Yield the signals that stop or reload a server, if this thread may handle them, and put their handlers back."""
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    before = {int(each): signal.getsignal(each) for each in signal.Signals if each.name in names}
    try:
        yield list(before)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
