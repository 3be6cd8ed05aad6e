"""The errors that a user can act on. Each message gives the cause and, where there is one, the cure."""

from collections.abc import Iterable


class FmxError(Exception):
    """A mistake in the input or the environment, as opposed to a bug in fmx."""


class ImageError(FmxError):
    """One picture cannot be used. Other pictures are unaffected."""


class LimitError(ImageError):
    """The input is past a stated limit."""


class ModelError(FmxError):
    """The model fails on input that is sound. `cause` leaves out its path, which is no business of a remote caller."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[0]} {self.cause}"


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, fit for a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items, and count the rest."""
    names = [repr(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
