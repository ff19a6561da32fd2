"""The routes."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Scope

from rushlight.server.admission import Admission
from rushlight.server.catalog import Catalog
from rushlight.server.endpoint import Endpoint, refuse
from rushlight.server.listening import HttpServer
from rushlight.server.monitor import Monitor
from rushlight.server.paths import FORM_REQUESTS, JSON_REQUESTS
from rushlight.server.queue import RequestQueue
from rushlight.server.refusals import Refusal


def http_server(catalog: Catalog, admission: Admission, most_waiting: int) -> HttpServer:
    queue = RequestQueue(max(catalog.lanes, 1) + most_waiting)
    monitor = Monitor(lambda: queue.present)

    async def health(_: Request) -> Response:
        """It needs no key, since probes seldom have one."""
        if catalog.is_gpu_lost:
            raise Refusal(503, "the GPU was lost; restart the server", code="gpu_lost")
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        admission.check(request)
        return monitor.metrics()

    async def models(request: Request) -> Response:
        admission.check(request)
        if "name" in request.path_params:
            return JSONResponse(catalog.card(request.path_params["name"]))
        return JSONResponse({"object": "list", "data": [catalog.card(name) for name in catalog.served]})

    routes = [
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        *(
            Route(path, Endpoint(kind, catalog, admission, queue), methods=["POST"])
            for path, kind in (JSON_REQUESTS | FORM_REQUESTS).items()
        ),
    ]

    def route_of(scope: Scope) -> str:
        """Each label costs Prometheus memory, so a client's own paths do not become labels."""
        return next((route.path for route in routes if route.matches(scope)[0] != Match.NONE), "other")

    app: ASGIApp = Starlette(routes=routes, exception_handlers={Refusal: refuse, HTTPException: refuse})
    if admission.origins:
        app = CORSMiddleware(app, list(admission.origins), allow_methods=["GET", "POST"], allow_headers=["*"])
    return HttpServer(monitor.watching(app, route_of), queue.stopping)
