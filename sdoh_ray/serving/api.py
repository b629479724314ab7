"""The HTTP routes, and the guard that every request passes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdoh_ray.serving import schema
from sdoh_ray.serving.access import is_authorized
from sdoh_ray.serving.chain import Chain
from sdoh_ray.serving.schema import Refusal
from sdoh_ray.serving.stages import log_failure

RETRY_SECONDS = 1
_PAGE = Path(__file__).parent / "page"
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_GUARDED = ("/v1/score", "/v1/classify", "/metrics")
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": schema.Problem, "description": meaning}
    for status, meaning in {
        401: "The API key is missing or wrong.",
        422: "The body is malformed or over a limit.",
        500: "A text broke a stage.",
        502: "The labeller's reply could not be parsed.",
        503: "Busy, stopping, or a stage is down. See Retry-After.",
        504: "Out of time.",
    }.items()
}
_PROBLEMS[413] = {"description": f"The body is over {schema.MAX_BODY_BYTES:,} bytes."}


@dataclass
class Service:
    """What the routes and the guard share in one replica."""

    chain: Chain
    key_digest: bytes | None
    timeout_s: float
    stages: Callable[[], Awaitable[dict[str, str]]]
    exposition: Callable[[], Awaitable[bytes]]
    in_flight: int = 0
    stopping: bool = False

    def respond(self, status: int = 200, **fields: object) -> Response:
        """Encoded by pydantic-core. FastAPI's own encoder takes longer than the model does."""
        headers = {"Retry-After": str(RETRY_SECONDS)} if status in (503, 504) else {}
        headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return Response(to_json({"model": self.chain.fingerprint, **fields}), status, headers, "application/json")


class Guard:
    """Checks the key before a body is read, sets a time limit, and lets no error's message out."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self.service = RequestBodyLimitMiddleware(app, schema.MAX_BODY_BYTES), service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        service, started, status = self.service, time.perf_counter(), 499  # the client left
        route = next((route for route in _GUARDED if scope["path"].endswith(route)), None)

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["X-Model-Fingerprint"] = service.chain.fingerprint
                headers["X-Content-Type-Options"] = "nosniff"
            await send(message)

        service.in_flight += 1
        try:
            await self._run(route, scope, receive, stamped)
        except Refusal as refusal:
            await service.respond(refusal.status, detail=refusal.detail)(scope, receive, stamped)
        finally:
            service.in_flight -= 1
            if route:
                service.chain.metrics.requests.labels(route, status).observe(time.perf_counter() - started)

    async def _run(self, route: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        service, header = self.service, Headers(scope=scope).get("authorization", "")
        if route and service.key_digest and not is_authorized(header, service.key_digest):
            raise Refusal(401, "Send the API key in the header `Authorization: Bearer KEY`.")
        if service.stopping:
            raise Refusal(503, "The service is stopping.")
        try:
            async with asyncio.timeout(service.timeout_s):
                await self.app(scope, receive, send)
        except Refusal:
            raise
        except TimeoutError:
            raise Refusal(
                504, f"No answer within {service.timeout_s:g} s. See /healthz, or send less at a time."
            ) from None
        except Exception as error:
            log_failure(error)
            raise Refusal(500, "The request failed. The ingress's log says where.") from None


def make_api(service: Service) -> FastAPI:
    api = FastAPIOffline(
        title="sdoh-ray",
        summary="Find social determinants of health in clinical notes.",
        version=version("sdoh-ray"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    api.add_middleware(Guard, service=service)
    api.mount("/page", StaticFiles(directory=_PAGE))
    # This gives the docs page its Authorize button. The guard does the checking.
    key = [Depends(HTTPBearer(auto_error=False))] if service.key_digest else []

    @api.post("/v1/score", response_model=schema.Scored, responses=_PROBLEMS, dependencies=key)
    async def score(body: schema.Notes) -> Response:
        """The findings of each note. `start` and `end` count Unicode code points."""
        ids = [note.note_id for note in body.notes]
        found = await service.chain.find([note.text for note in body.notes], ids, whole=False)
        return service.respond(
            results=[{"note_id": id_, "findings": findings} for id_, findings in zip(ids, found, strict=True)]
        )

    @api.post("/v1/classify", response_model=schema.Classified, responses=_PROBLEMS, dependencies=key)
    async def classify(body: schema.Sentences) -> Response:
        """The findings of each sentence, which is not split further."""
        found = await service.chain.find(body.sentences, [None] * len(body.sentences), whole=True)
        return service.respond(results=[{"findings": findings} for findings in found])

    @api.get("/healthz", response_model=schema.Health, responses={503: {"model": schema.Health}})
    async def health() -> Response:
        """200 once every stage can answer."""
        stages = await service.stages()
        return service.respond(200 if set(stages.values()) <= {"ready", "asleep"} else 503, stages=stages)

    @api.get("/metrics", response_class=Response, dependencies=key)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await service.exposition(), media_type=CONTENT_TYPE_LATEST)

    @api.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    @api.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        """FastAPI's own reply repeats the input."""
        if isinstance(error.body, bytes):  # it was left unparsed
            return service.respond(422, detail="Send JSON, with the header Content-Type: application/json.")
        first = error.errors()[0]
        return service.respond(422, detail=f"{'.'.join(map(str, first['loc']))}: {first['msg']}.")

    @api.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        response = service.respond(error.status_code, detail=error.detail)
        response.headers.update(error.headers or {})
        return response

    return api
