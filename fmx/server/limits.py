"""What the server accepts, and how each refusal maps to a status."""

from dataclasses import dataclass

from fmx.core.errors import FmxError, LimitError, ModelError


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 32 * 2**20  # of one request, before and after decompression
    pixels: int = 64_000_000
    batch: int = 256  # pictures in one tensor
    queue: int = 256  # requests waiting or running
    patience_seconds: float = 10.0  # for headers, for a pause in a body, and for reading a response

    @property
    def buffered_bytes(self) -> int:
        """The bodies of all requests together."""
        return 8 * self.body_bytes


class Refusal(FmxError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def as_refusal(error: FmxError) -> Refusal:
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error))
    if isinstance(error, ModelError):
        return Refusal(500, f"the model {error.cause}")
    return Refusal(413 if isinstance(error, LimitError) else 400, str(error))
