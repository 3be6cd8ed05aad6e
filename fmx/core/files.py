"""Writing files so that a crash or a full disk never costs an earlier one."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fmx.core.errors import FmxError, first_line

StrPath = str | os.PathLike[str]
ARTIFACTS = Path("artifacts")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a hidden path to write, which replaces `path` only if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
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


def check_writable(path: StrPath, *inputs: StrPath | None) -> None:
    """Fail before any long work if `path` cannot be written, or would replace one of the `inputs`."""
    target = Path(path).resolve()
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
