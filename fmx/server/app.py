"""The ASGI application: routes, the API key, errors and metrics."""

import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fmx.core.errors import FmxError
from fmx.runtime.classifier import Classifier
from fmx.server.batcher import Batcher
from fmx.server.endpoints import Endpoints, json_response
from fmx.server.limits import Limits, Refusal, as_refusal

Handler = Callable[[Request], Awaitable[Response]]

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def create_app(classifier: Classifier, limits: Limits, api_key: str | None = None) -> Starlette:
    """Warm the model up, and return the application."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    requests = prometheus.Counter("fmx_requests", "Requests answered", ["endpoint", "status"], registry=registry)
    latency = prometheus.Histogram(
        "fmx_request_seconds", "Time to answer", ["endpoint"], registry=registry, buckets=_LATENCY_BUCKETS
    )
    batch_sizes = prometheus.Histogram(
        "fmx_batch_size", "Pictures per batch", registry=registry, buckets=[2**n for n in range(9)]
    )
    batcher = Batcher(classifier, limits.queue, batch_sizes.observe)
    prometheus.Gauge("fmx_queue_length", "Requests waiting or running", registry=registry).set_function(
        lambda: batcher.pending
    )
    endpoints = Endpoints(classifier, batcher, limits)

    def route(path: str, handler: Handler, method: str = "GET", public: bool = False) -> Route:
        timer = latency.labels(handler.__name__)

        async def guarded(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if api_key and not public:
                    _check_key(request, api_key)
                response = await handler(request)
            except FmxError as error:
                refusal = as_refusal(error)
                response = _error(refusal.status, str(refusal))
            except ClientDisconnect:
                response = _error(499, "the client went away")
            requests.labels(handler.__name__, response.status_code).inc()
            timer.observe(time.perf_counter() - started)
            return response

        return Route(path, guarded, methods=[method])

    async def metrics(_: Request) -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def unrouted(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _error(error.status_code, error.detail)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        batcher.close()

    routes = [route("/predict", endpoints.predict, "POST")]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            route(f"{model}/infer", endpoints.infer, "POST"),
            route(f"{model}/ready", endpoints.ready, public=True),
            route(model, endpoints.model_metadata),
        ]
    routes += [
        route("/v2/health/live", endpoints.live, public=True),
        route("/v2/health/ready", endpoints.ready, public=True),
        route("/v2", endpoints.server_metadata),
        route("/metrics", metrics),
        route("/openapi.json", _static("openapi.json", "application/json"), public=True),
        route("/", _static("page.html", "text/html"), public=True),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: unrouted}, lifespan=lifespan)


def _static(name: str, media_type: str) -> Handler:
    content = Path(__file__).with_name(name).read_bytes()

    async def static(_: Request) -> Response:
        return Response(content, media_type=media_type)

    return static


def _check_key(request: Request, api_key: str) -> None:
    given = request.headers.get("x-api-key") or request.headers.get("authorization", "").partition(" ")[2]
    if not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
        raise Refusal(401, "send the API key as 'Authorization: Bearer KEY'")


def _error(status: int, message: str) -> Response:
    return json_response({"error": message}, status, _ERROR_HEADERS.get(status))
