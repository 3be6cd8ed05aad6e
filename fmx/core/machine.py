"""What this machine offers."""

import ctypes
import math
import os
import platform
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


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


def describe_machine() -> str:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = (info.get("flags") or info.get("Features", "")).split()
    kernels = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp") if flag in flags]
    name = info.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join([f'{usable_cpus()} CPUs', *kernels])}), {platform.system()}"


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. Mapping them afresh at every step takes a third of the time of training."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
