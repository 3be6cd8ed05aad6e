"""What the two URLs that run a model answer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmx.core.errors import FmxError, LimitError, ModelError
from fmx.data.preprocess import prepare
from fmx.reports.pictures import data_url
from fmx.server.batcher import Batcher
from fmx.server.board import Board
from fmx.server.bodies import Body, decompress, uploaded_file
from fmx.server.inference_protocol import HEADER_LENGTH, format_response, parse_request
from fmx.server.limits import Refusal
from fmx.server.served_model import Question, ServedModel
from fmx.server.settings import Settings

_SMALL_BYTES, _SMALL_PIXELS = 16_384, 128 * 128
_LARGEST_PLAUSIBLE_INPUT = 10_000  # far past pixels on any scale


class Request(NamedTuple):
    headers: Any
    query: dict[str, str]
    protocol: Any  # Granian's, for the body
    model: ServedModel


class Response(NamedTuple):
    content: bytes
    media_type: str = "application/json"
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content))


class Endpoints:
    def __init__(self, settings: Settings, board: Board) -> None:
        self._limits, self._board = settings.limits, board
        self._batcher = Batcher(max(1, settings.threads // settings.workers), settings.limits.queue, board)

    async def predict(self, request: Request) -> Response:
        top_k, recipe = request.query.get("top_k", "5"), request.model.classifier.preprocessing
        if not (top_k.isdecimal() and len(top_k) < 10 and int(top_k)):
            raise FmxError("top_k must be a whole number, 1 or more")
        seen = []

        def start(body: bytes, max_pixels: int) -> Question:
            seen.append(prepare(body, recipe, max_pixels))
            return Question(seen[0], int(top_k))

        answer = await self._through_the_model(request, start, request.model.classify)
        if request.query.get("show_input") in ("true", "1"):
            return json_response(msgspec.to_builtins(answer) | {"input": data_url(seen[0].pixels)})
        return json_response(answer)

    async def infer(self, request: Request) -> Response:
        signature, header_length, asked = request.model.signature, request.headers.get(HEADER_LENGTH), []

        def start(body: bytes, _: int) -> np.ndarray:
            tensor, reply = parse_request(body, header_length, signature, self._limits.batch)
            asked.append((reply, np.abs(tensor).max()))
            return tensor

        logits = await self._through_the_model(request, start, request.model.score)
        reply, largest = asked[0]
        if not np.isfinite(logits).all():
            if largest > _LARGEST_PLAUSIBLE_INPUT:
                raise FmxError("the input's values are so large that the scores overflow")
            raise ModelError(signature.model, "gives NaN or infinite scores; its weights are broken")
        content, json_length = format_response(logits, reply, signature)
        if json_length is None:
            return Response(content)
        return Response(content, "application/octet-stream", headers=((HEADER_LENGTH, str(json_length)),))

    async def _through_the_model(
        self, request: Request, start: Callable[[bytes, int], Any], run: Callable[..., Any]
    ) -> Any:
        self._batcher.check_room()
        limits, headers, model = self._limits, request.headers, request.model
        encoding, content_type = headers.get("content-encoding", "identity").lower(), headers.get("content-type", "")
        async with Body(headers, request.protocol, limits, self._board) as body:
            if content_type.lower().startswith("multipart/form-data"):
                if encoding != "identity":
                    body, encoding = await asyncio.to_thread(decompress, body, encoding, limits.body_bytes), "identity"
                body = await uploaded_file(body, content_type)
            if len(body) <= _SMALL_BYTES and model.is_light and encoding == "identity":
                with suppress(LimitError):  # a small file can hold a large picture
                    briefly = partial(start, body, min(limits.pixels, _SMALL_PIXELS))
                    return await self._batcher.submit(briefly, run, model.batch, is_brief=True)

            disconnect = asyncio.ensure_future(request.protocol.watch())

            def prepare_if_wanted() -> Any:
                if disconnect.done():
                    raise Refusal(499, "the client went away")
                return start(decompress(body, encoding, limits.body_bytes), limits.pixels)

            try:
                return await self._batcher.submit(prepare_if_wanted, run, model.batch)
            finally:
                disconnect.cancel()
