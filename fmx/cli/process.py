"""Settings for the whole process. The command line owns its process; a library call may not touch these."""

import ctypes
import gc
import platform
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Terminated(BaseException):
    """SIGTERM as an exception, since unwinding removes half-written files."""


def collect_garbage_less_often() -> None:
    """At Python 3.11's default, loading NumPy and Pillow sets off many collections that find nothing."""
    gc.set_threshold(20_000)


def admit_large_pictures() -> None:
    """fmx has limits of its own, and Pillow's is below what a 200-megapixel phone produces."""
    from PIL import Image

    from fmx.data.images import MAX_PIXELS

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", module="PIL")  # about size and damaged metadata, neither of which spoils a pixel


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. Mapping them afresh at every step takes a third of the time of training."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
