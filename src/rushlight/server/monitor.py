"""A log line for each request, and Prometheus' metrics. Neither holds a prompt or a reply."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rushlight.server.jobs import Job, Usage
from rushlight.server.refusals import LOG, Refusal

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_KEY = "rushlight.visit"


@dataclass
class Visit:
    """What became of one request."""

    started_at: float = field(default_factory=time.monotonic)
    route: str = "other"
    status: int = 500
    job: Job | None = None
    refusal: Refusal | None = None
    """Its status counts even if a stream had begun with 200."""


def visit_of(scope: Scope) -> Visit:
    visit: Visit = scope[_KEY]
    return visit


class Monitor:
    def __init__(self, present: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"rushlight_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"rushlight_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS
            )

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        meanings = ("Tokens read.", "Tokens read that the KV cache already held.", "Tokens generated.")
        self._tokens = [counter(*named, "model") for named in zip(Usage._fields, meanings, strict=True)]
        self._duration = seconds("request_duration", "From a request's arrival to its end.", "route")
        self._first_token = seconds("time_to_first_token", "From a request's arrival.", "model")
        active = Gauge("rushlight_requests_active", "Requests that run or wait.", registry=registry)
        active.set_function(present)

    def metrics(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def watching(self, app: ASGIApp, route_of: Callable[[Scope], str]) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            visit = scope[_KEY] = Visit(route=route_of(scope))

            async def noting(message: Message) -> None:
                visit.status = message.get("status", visit.status)
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                self._record(f"{scope['method']:.10} {quote(scope['path'][:100])}", visit)

        return watched

    def _record(self, request: str, visit: Visit) -> None:
        status = visit.refusal.status if visit.refusal else visit.status
        duration = time.monotonic() - visit.started_at
        self._requests.labels(visit.route, status).inc()
        self._duration.labels(visit.route).observe(duration)
        facts: dict[str, object] = {"time": f"{duration:.3f}s"}
        if (job := visit.job) is not None:
            if job.first_token_at is not None:
                wait = job.first_token_at - visit.started_at
                self._first_token.labels(job.model).observe(wait)
                facts["first_token"] = f"{wait:.3f}s"
            usage = job.usage
            for counter, tokens in zip(self._tokens, usage, strict=True):
                counter.labels(job.model).inc(tokens)
            facts |= {"model": job.model, **usage._asdict()}
        if visit.refusal and visit.refusal.code:  # Not its message, which may quote the request.
            facts["error"] = visit.refusal.code
        LOG.info("%s %d %s", request, status, " ".join(f"{name}={value}" for name, value in facts.items()))
