"""The routes, and the guard in front of them all."""

import hmac
import time
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_rocm import __version__

from .backend import Backend
from .eplb_routes import add_eplb_routes
from .errors import ApiError
from .exchange import Exchange, Gate, error_response, json_response
from .protocol import Body, ChatBody, CompletionBody, Object
from .service import CHAT, COMPLETIONS
from .settings import ServerConfig

HEALTH, METRICS = "/health", "/metrics"
_ERROR = {"description": "An error in OpenAI's shape.", "content": {"application/json": {}}}


class Guard:
    """Refuses by default, so that a new route cannot be left open."""

    def __init__(self, app: ASGIApp, config: ServerConfig, main_port: int) -> None:
        self.app, self._main_port = app, main_port
        self._keys = [key.get_secret_value().encode() for key in config.api_key]

    def _is_authorised(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        matches = [hmac.compare_digest(given.strip(), key) for key in self._keys]
        return scheme.lower() == b"bearer" and any(matches)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["path"] != HEALTH and self._keys and not self._is_authorised(scope):
            app = error_response(
                ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            )
        elif scope["server"][1] != self._main_port and scope["path"] not in (HEALTH, METRICS):
            app = error_response(ApiError(404, "this port serves only /metrics and /health"))
        await app(scope, receive, send)


def _describing(body: type[Body]) -> dict[str, Any]:
    """The routes read their own bodies, within limits, so FastAPI has to be told their schemas."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {
        "openapi_extra": {
            "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
        },
        "responses": {200: {"content": {"text/event-stream": {}}}, "4XX": _ERROR, 503: _ERROR},
    }


def create_app(backend: Backend, config: ServerConfig) -> FastAPI:
    app = FastAPI(
        title="fastdeploy_rocm",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    gate, created = Gate(backend, config), int(time.time())

    def model_entry() -> Object:
        service = backend.service
        entry = {
            "id": service.model_name,
            "object": "model",
            "created": created,
            "owned_by": "FastDeploy",
        }
        return entry | {"max_model_len": service.max_model_len}

    @app.post(CHAT, **_describing(ChatBody))
    async def chat() -> Response:
        return Exchange(gate, CHAT)

    @app.post(COMPLETIONS, **_describing(CompletionBody))
    async def complete() -> Response:
        return Exchange(gate, COMPLETIONS)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_entry()]})

    @app.get("/v1/models/{name:path}", responses={"4XX": _ERROR})
    async def model(name: str) -> Response:
        backend.service.check_model(name)
        return json_response(model_entry())

    @app.get(HEALTH, response_class=Response)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        return Response(status_code=200 if backend.is_healthy else 503)

    @app.get(METRICS, response_class=Response)
    async def metrics() -> Response:
        return Response(backend.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    add_eplb_routes(app, backend, config)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        response = error_response(ApiError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response

    _, schemas = models_json_schema(
        [(ChatBody, "validation"), (CompletionBody, "validation")],
        ref_template="#/components/schemas/{model}",
    )
    description = app.openapi()
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    app.openapi = lambda: description  # type: ignore[method-assign]
    return app
