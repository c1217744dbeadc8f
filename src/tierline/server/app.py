"""The routes."""

import asyncio
import time
from array import array
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from tierline.config.sampling import SamplingParams
from tierline.errors import TierlineError
from tierline.runtime import GenerationRequest
from tierline.server.endpoints import ENDPOINTS, Endpoint
from tierline.server.errors import ApiError, client_left, json_response
from tierline.server.middleware import (
    HEALTH_PATH,
    METRICS_PATHS,
    REQUEST_ID,
    RequestMiddleware,
    error_response,
)
from tierline.server.parsing import read_body
from tierline.server.reply import Reply
from tierline.server.service import Caller, Service
from tierline.server.streaming import GenerationResponse
from tierline.version import __version__

T = TypeVar("T")

# The cause may name hosts and files, and /health needs no key.
_UNHEALTHY = "the engine is dead, stalled or shutting down"


async def _unless_client_leaves(http: Request, work: "asyncio.Future[T]") -> T:
    """Work that has not begun is dropped with its client."""
    # After the body, only a disconnect can come.
    watcher: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([watcher, work], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
    if not work.done():
        work.cancel()
        raise client_left()
    return work.result()


def _add_posts(app: FastAPI, service: Service) -> dict[str, Any]:
    """Returns the schemas that the routes refer to."""
    kinds = [endpoint.kind for endpoint in ENDPOINTS.values()]
    template = "#/components/schemas/{name}"
    schemas, components = msgspec.json.schema_components(kinds, ref_template=template)

    def add(path: str, endpoint: Endpoint, schema: dict[str, Any]) -> None:
        async def handle(http: Request) -> Response:
            body = await read_body(http, service.options)
            result = endpoint.prepare(Caller(service, http.state.owner), body)
            if isinstance(result, asyncio.Future):
                result = await _unless_client_leaves(http, result)
            if not isinstance(result, Reply):
                return json_response(result)
            http.state.slots.hold(result.prepared.choices)
            return GenerationResponse(service, result, http.state.log)

        names = service.options.served_model_name
        components[endpoint.kind.__name__]["properties"]["model"] = {"enum": names}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        name = endpoint.translate.__name__
        app.post(path, name=name, openapi_extra={"requestBody": body})(handle)

    for (path, endpoint), schema in zip(ENDPOINTS.items(), schemas, strict=True):
        add(path, endpoint, schema)
    return components


def _add_stored_responses(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{id}")
    async def stored_response(id: str, http: Request) -> Response:
        if http.query_params.get("stream") not in (None, "false"):
            raise ApiError("stream is not supported: a stored response comes whole", "stream")
        http.state.slots.hold(1)
        body = service.responses.find(http.state.owner, id).response
        return Response(body, media_type="application/json")

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str, http: Request) -> Response:
        service.responses.remove(http.state.owner, id)
        return json_response({"id": id, "object": "response", "deleted": True})


def _add_operations(app: FastAPI, service: Service) -> None:
    @app.get(HEALTH_PATH)
    @app.head(HEALTH_PATH, include_in_schema=False)
    @app.get("/ping", name="ping")
    @app.api_route("/ping", methods=["HEAD", "POST"], include_in_schema=False)
    async def health() -> Response:
        if service.trouble():
            raise ApiError(_UNHEALTHY, status=503)
        return Response()

    @app.get("/health_generate")
    async def health_generate(http: Request) -> Response:
        service.admit(http.state.slots)
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        request = GenerationRequest(array("i", [0]), params, use_cache=False)
        generation = service.runtime.prepare(request)
        service.runtime.submit([generation])
        await read_body(http, service.options)
        output = await _unless_client_leaves(http, asyncio.ensure_future(generation))
        if output.outputs[0].finish_reason not in ("stop", "length"):
            raise ApiError(output.error or _UNHEALTHY, status=503)
        return Response()

    @app.post("/reset_prefix_cache")
    @app.post("/flush_cache", name="flush_cache")
    async def reset_prefix_cache() -> Response:
        await asyncio.to_thread(service.runtime.reset_prefix_cache)
        return Response()

    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    for path in METRICS_PATHS:
        app.get(path)(metrics)
        app.head(path, include_in_schema=False)(metrics)


def _add_descriptions(app: FastAPI, service: Service) -> None:
    facts = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tierline",
        "max_model_len": service.runtime.loaded.max_seq_len,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [{"id": name, **facts} for name in service.options.served_model_name]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response({"id": service.preprocessor.model_name(name), **facts})

    @app.get("/server_info")
    @app.get("/model_info", name="model_info")
    @app.get("/get_server_info", include_in_schema=False)
    @app.get("/get_model_info", include_in_schema=False)
    async def server_info() -> Response:
        name, settings = service.options.served_model_name[0], service.runtime.loaded.settings
        names = dict.fromkeys(("served_model_name", "model_id", "model_path"), name)
        sizes = {"dp_size": 1, "tp_size": settings.tensor_parallel_size}
        sizes["kv_block_size"] = settings.kv_cache_config.tokens_per_block
        return json_response(names | sizes | {"is_generation": True, "version": __version__})

    @app.get("/get_load")
    async def load() -> Response:
        stats = service.runtime.stats()
        return json_response({"load": stats.running + stats.waiting})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})


async def _error_response(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(http.scope, ApiError.of(error))
    refusal = ApiError(f"{error.detail}; see /openapi.json", status=error.status_code)
    response = error_response(http.scope, refusal)
    response.headers.update(error.headers or {})
    return response


def build_app(service: Service) -> ASGIApp:
    # The pages of documentation would load scripts from other hosts.
    app = FastAPI(title="Tierline", version=__version__, docs_url=None, redoc_url=None)
    for kind in (ApiError, TierlineError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    components, options = _add_posts(app, service), service.options
    for add_routes in _add_stored_responses, _add_descriptions, _add_operations:
        add_routes(app, service)
    description = app.openapi()
    description.setdefault("components", {}).setdefault("schemas", {}).update(components)
    if options.root_path:
        description["servers"] = [{"url": options.root_path}]
    guarded = RequestMiddleware(app, service, [r for r in app.routes if isinstance(r, Route)])
    if not options.allowed_origins:
        return guarded
    # Outermost, since a browser sends no key when it asks what is allowed.
    return CORSMiddleware(
        guarded, options.allowed_origins, ["*"], ["*"], expose_headers=[REQUEST_ID, "retry-after"]
    )
