"""Writing files so that a crash or a full disk never costs an earlier one."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fmx.core.errors import FmxError, first_line

StrPath = str | os.PathLike[str]
ARTIFACTS = Path("artifacts")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a hidden path to write, which replaces `path` only if the block succeeds."""
    check_writable(path)
    target = _real(path)
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FmxError(f"cannot write {path}: {first_line(error)}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: StrPath, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


@contextmanager
def claim(*outputs: StrPath | None, inputs: Iterable[StrPath | None] = ()) -> Iterator[None]:
    """Before any long work, check that the outputs can be written, and keep other runs from them until it ends."""
    sources = list(inputs)
    with ExitStack() as stack:
        for path in filter(None, outputs):
            check_writable(path, *sources)
            stack.enter_context(_locked(path))
        yield


@contextmanager
def _locked(path: StrPath) -> Iterator[None]:
    from filelock import FileLock, Timeout

    target = _real(path)
    marker = target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.lock")
    try:
        held = FileLock(marker).acquire(blocking=False)
    except Timeout:
        raise FmxError(f"{path} is already an output, of this run or of another; choose another path") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and the release removes it
                marker.unlink()


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(path))


def check_writable(path: StrPath, *inputs: StrPath | None) -> None:
    """Fail if `path` cannot be written, or would replace one of the `inputs`."""
    target = _real(path)
    if target.is_symlink():
        raise FmxError(f"cannot write {path}: it is a link that leads back to itself")
    if target.exists():
        if not target.is_file():
            raise FmxError(f"cannot write {path}: it is not a regular file; name a file")
        if any(source and os.path.exists(source) and target.samefile(source) for source in inputs):
            raise FmxError(f"{path} is also an input; choose another output path")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise FmxError(f"cannot write {path}: {first_line(error)}") from error


def existing_file(path: StrPath, kind: str) -> Path:
    if not os.path.isfile(path):
        raise FmxError(f"{kind} {path} " + ("is not a file" if os.path.exists(path) else "does not exist"))
    return Path(path)


def sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder(name: str) -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("fmx") / name
