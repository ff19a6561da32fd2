"""One request's way from its first byte to the end of its reply."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from rushlight.server import records
from rushlight.server.admission import SMALL_BODY, Admission
from rushlight.server.catalog import Catalog
from rushlight.server.jobs import Job
from rushlight.server.monitor import visit_of
from rushlight.server.queue import RequestQueue
from rushlight.server.refusals import Refusal

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app, since it must watch for the client's leaving while it waits, works and writes."""

    kind: type[records.Request]
    catalog: Catalog
    admission: Admission
    queue: RequestQueue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self.admission.check(request)
            async with self._until_stopped():
                job = visit_of(scope).job = await self._prepare(request)
            with closing(job):
                await self._answer(job, request, send)
        except Exception as error:
            await (await refuse(request, error))(scope, receive, send)

    async def _prepare(self, request: Request) -> Job:
        async with (
            self.admission.body(request, is_recording=self.kind.is_recording) as body,
            _until_gone(request),
        ):
            make = partial(self.kind.job, body, request.headers.get("content-type", ""), self.catalog)
            return await self.queue.prepare(make, is_large=len(body) > SMALL_BODY)

    async def _answer(self, job: Job, request: Request, send: Send) -> None:
        async def write(events: Iterable[str], *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": more})

        async def work() -> None:
            async with self._until_stopped(), _until_gone(request):
                await self.queue.run(parts, lambda event: write([job.event(event)]))

        with self.queue.places(len(parts := job.parts())):
            if not job.is_streamed:
                await work()
                response = Response(await asyncio.to_thread(job.body), media_type=job.media_type)
                await response(request.scope, request.receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            await write(job.opening())
            try:
                await work()
                ending = job.closing()
            except Exception as error:  # The status has gone out already.
                job.close()
                refusal = visit_of(request.scope).refusal = Refusal.of(error)
                ending = job.failing(refusal)
            await write(ending, more=False)

    def _until_stopped(self) -> AbstractAsyncContextManager[None]:
        refusal = partial(Refusal, 503, "the server is shutting down; try again later", code="shutting_down")
        return _until(self.queue.stopping.wait, refusal)


async def refuse(request: Request, error: Exception) -> Response:
    refusal = visit_of(request.scope).refusal = Refusal.of(error)
    return JSONResponse(refusal.body, refusal.status)


def _until_gone(request: Request) -> AbstractAsyncContextManager[None]:
    """After the body, only a disconnection can come. The status is nginx's, and only the log sees it."""
    return _until(request.receive, partial(Refusal, 499, "the client has left", code="client_left"))


@asynccontextmanager
async def _until(
    happens: Callable[[], Awaitable[object]], refusal: Callable[[], Refusal]
) -> AsyncIterator[None]:
    """Interrupts the block as soon as something happens."""

    async def watch() -> None:
        await happens()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise refusal() from None
        raise
