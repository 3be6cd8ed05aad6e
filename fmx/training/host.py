"""Where training runs, and leaving PyTorch as the host had it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fmx.core.errors import FmxError


def torch_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise FmxError(f"training runs on cpu or cuda, not {name}")
    if name == "cuda" and not torch.cuda.is_available():
        raise FmxError("PyTorch finds no CUDA device; install an NVIDIA driver, or use --device cpu")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def borrowed_torch(threads: int) -> Iterator[None]:
    """Give the host back its thread count and its random state."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
