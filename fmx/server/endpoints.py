"""What each URL answers."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from fmx.core.errors import FmxError, LimitError, ModelError
from fmx.data.preprocess import prepare, to_tensor
from fmx.reports.pictures import data_url
from fmx.runtime.classifier import Classifier
from fmx.runtime.model_file import row_width
from fmx.server.batcher import Batcher
from fmx.server.bodies import BodyReader, decompress, is_form, uploaded_file
from fmx.server.inference_protocol import HEADER_LENGTH, Signature, format_response, parse_request
from fmx.server.limits import Limits, Refusal

Prepared = tuple[np.ndarray, Callable[[np.ndarray], Response]]

_SMALL_BYTES, _SMALL_PIXELS = 16_384, 128 * 128
_LARGEST_PLAUSIBLE_INPUT = 10_000  # far past pixels on any scale


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class Endpoints:
    def __init__(self, classifier: Classifier, batcher: Batcher, limits: Limits) -> None:
        self._classifier, self._batcher, self._limits, self._bodies = classifier, batcher, limits, BodyReader(limits)
        model = classifier.model
        self.signature = Signature(
            model.path.stem,
            model.input.name,
            model.input_shape,
            model.output.name,
            classifier.labels,
            classifier.scoring,
        )

    async def predict(self, request: Request) -> Response:
        top_k = request.query_params.get("top_k", "5")
        if not (top_k.isdecimal() and len(top_k) < 10 and int(top_k)):
            raise FmxError("top_k must be a whole number, 1 or more")
        show_input = request.query_params.get("show_input") in ("true", "1")
        recipe = self._classifier.preprocessing

        def start(body: bytes, max_pixels: int) -> Prepared:
            fitted = prepare(body, recipe, max_pixels)

            def finish(logits: np.ndarray) -> Response:
                answer = self._classifier.rank(logits, int(top_k))[0]
                if show_input:
                    return json_response(msgspec.to_builtins(answer) | {"input": data_url(fitted.pixels)})
                return json_response(answer)

            return to_tensor([fitted.pixels], recipe), finish

        return await self._through_the_model(request, start)

    async def infer(self, request: Request) -> Response:
        self._check_model(request)

        def start(body: bytes, _: int) -> Prepared:
            tensor, reply = parse_request(body, request.headers.get(HEADER_LENGTH), self.signature, self._limits.batch)

            def finish(logits: np.ndarray) -> Response:
                if not np.isfinite(logits).all():
                    raise self._blame_for_overflow(tensor)
                content, json_length = format_response(logits, reply, self.signature)
                if json_length is None:
                    return Response(content, media_type="application/json")
                return Response(
                    content, headers={HEADER_LENGTH: str(json_length)}, media_type="application/octet-stream"
                )

            return tensor, finish

        return await self._through_the_model(request, start)

    async def live(self, _: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        """The server listens only after warm-up, so any answer means ready."""
        self._check_model(request)
        return json_response({"ready": True, **request.path_params})

    async def server_metadata(self, _: Request) -> Response:
        return json_response(
            {"name": "fmx", "version": version("fmx"), "extensions": ["binary_tensor_data", "classification"]}
        )

    async def model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        signature = self.signature

        def tensor(name: str, *shape: int) -> list[dict[str, Any]]:
            return [{"name": name, "datatype": "FP32", "shape": [-1, *shape]}]

        tensors = {
            "inputs": tensor(signature.input, *signature.shape),
            "outputs": tensor(signature.output, row_width(self._classifier.model.output) or len(signature.labels)),
        }
        return json_response({"name": signature.model, "versions": ["1"], "platform": "onnx_onnxv1", **tensors})

    async def _through_the_model(self, request: Request, start: Callable[[bytes, int], Prepared]) -> Response:
        self._batcher.check_room()
        limits = self._limits
        async with self._bodies.read(request) as body:
            is_packed = "content-encoding" in request.headers
            if is_form(request.headers):
                if is_packed:
                    body, is_packed = (
                        await asyncio.to_thread(decompress, body, request.headers, limits.body_bytes),
                        False,
                    )
                body = await uploaded_file(body, request.headers)
            # Handing the interpreter from thread to thread costs more than a thumbnail does, so those stay on this one.
            if len(body) <= _SMALL_BYTES and not self._batcher.is_heavy and not is_packed:
                try:
                    tensor, finish = start(body, min(limits.pixels, _SMALL_PIXELS))
                except LimitError:
                    pass
                else:
                    return finish(await self._batcher.submit(lambda: (tensor, np.asarray)))

            disconnect = asyncio.ensure_future(request.receive())  # the only message that can follow the body

            def prepare_if_wanted() -> Prepared:
                if disconnect.done():
                    raise Refusal(499, "the client went away")
                return start(decompress(body, request.headers, limits.body_bytes) if is_packed else body, limits.pixels)

            try:
                return await self._batcher.submit(prepare_if_wanted)
            finally:
                disconnect.cancel()

    def _blame_for_overflow(self, tensor: np.ndarray) -> FmxError:
        if np.abs(tensor).max() > _LARGEST_PLAUSIBLE_INPUT:
            return FmxError("the input's values are so large that the scores overflow")
        return ModelError(self._classifier.model.path, "gives NaN or infinite scores; its weights are broken")

    def _check_model(self, request: Request) -> None:
        wanted = request.path_params
        if wanted.get("name", self.signature.model) != self.signature.model or wanted.get("version", "1") != "1":
            raise Refusal(404, f"no such model; this server has version 1 of {self.signature.model!r}")
