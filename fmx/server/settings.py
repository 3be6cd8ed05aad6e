"""What a server is to do. It crosses to each of its processes."""

import ipaddress
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fmx.core.card import Card
from fmx.core.errors import FmxError, first_line, some
from fmx.core.files import StrPath
from fmx.core.machine import usable_cpus
from fmx.runtime.classifier import Classifier
from fmx.runtime.describing import described
from fmx.runtime.engines.devices import wants_gpu
from fmx.runtime.model_file import ModelFile
from fmx.server.limits import Limits

Model = Classifier | StrPath | None


class Build(NamedTuple):
    """A model file as it was when it was read, so that every worker serves the same bytes."""

    path: Path
    content: bytes
    card: Card

    @classmethod
    def of(cls, file: ModelFile) -> "Build":
        assert file.card is not None
        return cls(file.path, file.content, file.card)


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: str
    port: int
    workers: int
    threads: int  # of all the workers together
    device: str
    limits: Limits
    api_key: str | None = field(repr=False)
    origins: frozenset[str]
    log_level: int
    flags: list[tuple[Path, dict[str, Any]]]  # each model's path, and what the user said that it does not

    def read_again(self) -> list[Build]:
        return [Build.of(described(ModelFile.read(path), **flags)) for path, flags in self.flags]


def check_key(api_key: str | None) -> str | None:
    if api_key is not None and not (api_key := api_key.strip()):  # a key from a file often ends in a newline
        raise FmxError("the API key is empty; give one, or leave out --api-key and unset FMX_API_KEY")
    return api_key


def check_origins(origins: str | Sequence[str]) -> frozenset[str]:
    """A browser sends an origin in just one form, and any other would never match."""
    cleaned = frozenset(each.lower().removesuffix("/") for each in ([origins] if isinstance(origins, str) else origins))
    for origin in cleaned - {"*"}:
        parts = urlsplit(origin)
        if not parts.netloc or origin != f"{parts.scheme}://{parts.netloc}" or "*" in origin:
            raise FmxError(f"--cors takes * or an origin such as http://localhost:5173, not {origin!r}")
    return cleaned


def check_names(files: Sequence[ModelFile]) -> None:
    if repeated := [name for name, count in Counter(each.path.stem for each in files).items() if count > 1]:
        raise FmxError(f"a model is served under its file's stem, and two are called {some(repeated)}; rename one")


def worker_count(files: Sequence[ModelFile], device: str, threads: int, workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise FmxError(f"workers must be at least 1, not {workers}")
    if sys.platform == "win32":  # Granian cannot share a port there
        return 1
    return workers or (1 if any(wants_gpu(each, device) for each in files) else min(threads, usable_cpus()))


def free_address(host: str, port: int, guarded: bool) -> tuple[str, int]:
    """The workers share a port, and would share it with another server too, unless that is found out first."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise FmxError(f"other machines can reach {host}; set FMX_API_KEY or --api-key, or pass --allow-anonymous")
        with socket.socket(family, kind, protocol) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
            return probe.getsockname()[:2]
    except OSError as error:
        raise FmxError(
            f"cannot listen on {host}:{port}: {first_line(error)}; choose another --host or --port"
        ) from error
