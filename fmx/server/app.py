"""The application, in Granian's RSGI interface: routes, the API key, other origins, errors and counting."""

import asyncio
import hmac
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from fmx.core.errors import FmxError, ImageError, some
from fmx.server.board import Board
from fmx.server.endpoints import Endpoints, Request, Response, json_response
from fmx.server.inference_protocol import HEADER_LENGTH
from fmx.server.limits import Refusal, as_refusal
from fmx.server.served_model import ServedModel
from fmx.server.settings import Settings

_MODEL_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/infer|/ready|)")
_ERROR_HEADERS = {401: (("www-authenticate", "Bearer"),), 503: (("retry-after", "1"),)}
_PREFLIGHT = (
    ("access-control-allow-methods", "GET, POST"),
    ("access-control-allow-headers", f"authorization, x-api-key, content-type, content-encoding, {HEADER_LENGTH}"),
    ("access-control-max-age", "600"),
)
_CHUNK_BYTES = 256 * 1024
_CURL_HINT = "; curl's -d alters a file, and --data-binary @FILE does not"


class _Route(NamedTuple):
    name: str  # in the metrics
    answer: Callable[[Request], Awaitable[Response]]
    methods: tuple[str, ...] = ("GET", "HEAD")
    is_public: bool = False


class App:
    def __init__(self, models: dict[str, ServedModel], settings: Settings, board: Board) -> None:
        self.models = models  # a reload replaces them, and each request keeps the one that it began with
        self._settings, self._board, endpoints = settings, board, Endpoints(settings, board)
        about = {"name": "fmx", "version": version("fmx"), "extensions": ["binary_tensor_data", "classification"]}
        description = Response(Path(__file__).with_name("openapi.json").read_bytes())
        self._routes = {
            "/predict": _Route("predict", endpoints.predict, ("POST",)),
            "MODEL/infer": _Route("infer", endpoints.infer, ("POST",)),
            "MODEL/ready": _Route("ready", _plain(_model_ready), is_public=True),
            "MODEL": _Route("model_metadata", _plain(lambda request: json_response(request.model.metadata()))),
            # A worker listens only after warm-up, so any answer means ready.
            "/v2/health/live": _Route("live", _plain(lambda _: json_response({"live": True})), is_public=True),
            "/v2/health/ready": _Route("ready", _plain(lambda _: json_response({"ready": True})), is_public=True),
            "/v2": _Route("server_metadata", _plain(lambda _: json_response(about | {"models": list(self.models)}))),
            "/metrics": _Route("metrics", _plain(self._metrics)),
            "/openapi.json": _Route("static", _plain(lambda _: description), is_public=True),
            "/": _Route("static", _plain(_page), is_public=True),
        }

    async def __rsgi__(self, scope: Any, protocol: Any) -> None:
        started, path, headers = time.perf_counter(), scope.path, scope.headers
        named = _MODEL_PATH.fullmatch(path) if path != "/predict" else None
        route = self._routes.get(f"MODEL{named['action']}" if named else path) if path.startswith("/") else None
        sharing = self._sharing(headers) if self._settings.origins else []
        if route is None:
            response = _error(404, "Not Found")
        elif scope.method == "OPTIONS" and len(sharing) > 1:
            response = Response(b"", status=204, headers=_PREFLIGHT)
        elif scope.method not in route.methods:
            response = _error(405, "Method Not Allowed")._replace(headers=(("allow", ", ".join(route.methods)),))
        else:
            response = await self._answer(route, scope, protocol, named)
            self._board.count_request(route.name, response.status, time.perf_counter() - started)
        sent = [("content-type", response.media_type), *response.headers, *sharing]
        if len(response.content) <= _CHUNK_BYTES:
            protocol.write_bytes(response.status, sent, response.content)
        else:
            await self._write_slowly(protocol, response, sent)

    async def _answer(self, route: _Route, scope: Any, protocol: Any, named: re.Match[str] | None) -> Response:
        try:
            if self._settings.api_key and not route.is_public:
                _check_key(scope.headers, self._settings.api_key)
            query = dict(parse_qsl(scope.query_string, keep_blank_values=True)) if scope.query_string else {}
            model = self._model(named["name"], named["version"]) if named else self._model(query.get("model"))
            return await route.answer(Request(scope.headers, query, protocol, model))
        except FmxError as error:
            refusal = as_refusal(error)
            error.__traceback__ = None  # it would hold the body in a cycle, until the next collection
            is_from_curl = type(error) is ImageError and scope.headers.get("user-agent", "").startswith("curl/")
            return _error(refusal.status, str(refusal) + (_CURL_HINT if is_from_curl else ""))
        except Exception:
            traceback.print_exc()
            return _error(500, "the server failed; its log has the cause")

    def _model(self, name: str | None, version: str | None = None) -> ServedModel:
        models = self.models
        if name is None:
            return next(iter(models.values()))
        if name not in models or version not in (None, "1"):
            known = "" if self._settings.api_key else f"; this server has version 1 of {some(models, 20)}"
            raise Refusal(404, f"no such model{known}")
        return models[name]

    def _sharing(self, headers: Any) -> list[tuple[str, str]]:
        origin, allowed = headers.get("origin"), self._settings.origins
        if not origin or not (origin in allowed or "*" in allowed):
            return [("vary", "origin")]
        shared = ("access-control-allow-origin", "*" if "*" in allowed else origin)
        return [("vary", "origin"), shared, ("access-control-expose-headers", f"{HEADER_LENGTH}, retry-after")]

    async def _write_slowly(self, protocol: Any, response: Response, headers: list[tuple[str, str]]) -> None:
        """Granian would keep a large response for ever, for a client that does not read it."""
        content = response.content
        writer = protocol.writer(response.status, [*headers, ("content-length", str(len(content)))])
        try:
            for start in range(0, len(content), _CHUNK_BYTES):
                async with asyncio.timeout(self._settings.limits.patience_seconds):
                    await writer.write_bytes(content[start : start + _CHUNK_BYTES])
        except (TimeoutError, RuntimeError):
            writer.abort()

    def _metrics(self, _: Request) -> Response:
        from prometheus_client import CONTENT_TYPE_LATEST

        from fmx.server.metrics import exposition

        return Response(exposition(self._board.rows()), CONTENT_TYPE_LATEST)


def _plain(answer: Callable[[Request], Response]) -> Callable[[Request], Awaitable[Response]]:
    async def answered(request: Request) -> Response:
        return answer(request)

    return answered


def _model_ready(request: Request) -> Response:
    return json_response({"ready": True, "name": request.model.signature.model})


@cache
def _page_content() -> bytes:
    from fmx.reports.rendering import render

    return render("server_page.html").encode()


def _page(_: Request) -> Response:
    return Response(_page_content(), "text/html; charset=utf-8")


def _check_key(headers: Any, api_key: str) -> None:
    """A header holds only ASCII, so the key may be percent-encoded."""
    given = (headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]).strip()
    if not any(hmac.compare_digest(each.encode(), api_key.encode()) for each in (given, unquote(given))):
        raise Refusal(
            401, "that API key was not accepted" if given else "send the API key as 'Authorization: Bearer KEY'"
        )


def _error(status: int, message: str) -> Response:
    return json_response({"error": message})._replace(status=status, headers=_ERROR_HEADERS.get(status, ()))
