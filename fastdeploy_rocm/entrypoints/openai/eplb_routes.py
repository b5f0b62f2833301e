"""FastDeploy's three routes for watching and steering expert load balancing."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import Response

from fastdeploy_rocm.validation import Real, Settings

from .backend import Backend
from .errors import ApiError
from .exchange import json_response, read_body
from .protocol import Object, parse_json
from .settings import ServerConfig


class _Rearrange(Settings):
    action: Literal["", "recv_expert_weight", "update_weight_from_tensor"] = ""
    data: list[list[Annotated[Real, Field(ge=0, le=1e18)]]] | None = None
    ips: list[str] = Field(default_factory=list)  # never contacted: this server has all replicas


class _Stats(Settings):
    clear_stat: bool = False


class _Check(Settings):
    action: Literal["", "check_load_weight_result"] = ""
    check_get_workloads: bool = False


def add_eplb_routes(app: FastAPI, backend: Backend, config: ServerConfig) -> None:
    engine = backend.config
    ask, eplb, tp = backend.engine.administer, engine.eplb, engine.tensor_parallel_size

    def require_credentials(body: Object) -> None:
        if not engine.enable_eplb:
            raise ValueError("expert load balancing is off: start with --enable-eplb")
        if not eplb.api_user:
            raise ApiError(
                401,
                "this route is off until eplb_config sets redundant_expert_api_user and "
                "redundant_expert_api_password",
            )
        wanted = {"user": eplb.api_user, "passwd": eplb.api_password.get_secret_value()}
        given = [body.pop(name, None) for name in wanted]
        matches = [
            isinstance(text, str) and hmac.compare_digest(text.encode(), right.encode())
            for text, right in zip(given, wanted.values(), strict=True)
        ]
        if not all(matches):
            raise ApiError(401, "the user or the password is wrong")

    def route(path: str) -> Callable[[Callable[[Object], Awaitable[Object]]], None]:
        def register(answer: Callable[[Object], Awaitable[Object]]) -> None:
            @app.post(path, include_in_schema=False)
            async def respond(request: Request) -> Response:
                try:
                    body = parse_json(
                        await read_body(request.scope, request.receive, config.max_body_bytes)
                    )
                    if not isinstance(body, dict):
                        raise ValueError("the body must be a JSON object")
                    require_credentials(body)
                    return json_response({"code": 0, "msg": "ok"} | await answer(body))
                except (ApiError, ValueError) as error:
                    return json_response(
                        {"code": 1, "msg": str(error)}, getattr(error, "status", 400)
                    )

        return register

    @route("/rearrange_experts")
    async def rearrange(fields: Object) -> Object:
        body = _Rearrange(**fields)
        if body.action == "update_weight_from_tensor":
            return {"msg": "nothing waits: each layer switches as soon as its experts have arrived"}
        if (body.action == "recv_expert_weight") != (body.data is not None):
            raise ValueError("data and the action recv_expert_weight go together")
        await ask("rearrange", body.data)
        return {}

    @route("/get_per_expert_tokens_stats")
    async def stats(fields: Object) -> Object:
        picks = await ask("take picks" if _Stats(**fields).clear_stat else "picks")
        # The first TP rank's entry holds those of all ranks.
        return {"data": [picks, *[[[0] * len(picks[0])] * len(picks)] * (tp - 1)]}

    @route("/check_redundant")
    async def check(fields: Object) -> Object:
        body = _Check(**fields)
        status = await ask("status")
        if body.action:
            return {"data": [int(status == "DONE")] * tp}
        return {"status": status} | (
            {"data": await ask("tables")} if body.check_get_workloads else {}
        )
