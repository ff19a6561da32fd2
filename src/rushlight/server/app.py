"""The endpoints."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rushlight.core.errors import Error
from rushlight.llm.model import LLM
from rushlight.llm.stream import Stream
from rushlight.server.admission import Admission
from rushlight.server.queue import RequestQueue
from rushlight.server.refusals import Refusal
from rushlight.server.replies import Json, Reply
from rushlight.server.requests import Chat, Continuation, Generation


def application(llm: LLM, name: str, admission: Admission, capacity: int) -> Starlette:
    """`capacity` counts the requests that run and those that wait."""
    queue = RequestQueue(capacity)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "rushlight"}

    async def models(request: Request) -> Response:
        admission.check(request)
        if "name" not in request.path_params:
            return JSONResponse({"object": "list", "data": [card]})
        if request.path_params["name"] != name:
            raise Refusal(404, f"the only model here is {name}", code="model_not_found", param="model")
        return JSONResponse(card)

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/chat/completions", _Endpoint(Chat, llm, name, admission, queue), methods=["POST"]),
        Route("/v1/completions", _Endpoint(Continuation, llm, name, admission, queue), methods=["POST"]),
    ]
    handlers = dict.fromkeys([Refusal, HTTPException, Error, Exception], _refuse)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _refuse(_: Request, error: Exception) -> Response:
    refusal = Refusal.of(error)
    return JSONResponse(refusal.body, refusal.status)


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI app, since it must watch for the client's leaving while it waits, works and writes."""

    kind: type[Generation]
    llm: LLM
    name: str
    admission: Admission
    queue: RequestQueue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self.admission.check(request)
        asked = self.kind.parse(await self.admission.read_body(request))
        with self.queue.place():
            # Tokenising a long prompt would hold up every other client.
            stream = await asyncio.to_thread(self.llm.stream, asked.given(), **asked.options())
            answer = asyncio.create_task(self._answer(asked, stream, request, send))
            departure = asyncio.ensure_future(receive())  # After the body, only a disconnection can come.
            try:
                done, _ = await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                stream.close()
                answer.cancel()
                departure.cancel()
            if answer in done:
                answer.result()

    async def _answer(self, asked: Generation, stream: Stream, request: Request, send: Send) -> None:
        reply = Reply(self.name, is_chat=self.kind is Chat)
        if asked.stream:
            events, headers = self._events(asked, stream, reply), {"Cache-Control": "no-cache"}
            await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
            return
        async for _ in self.queue.pieces(stream):
            pass
        await JSONResponse(reply.whole(stream.completion))(request.scope, request.receive, send)

    async def _events(self, asked: Generation, stream: Stream, reply: Reply) -> AsyncIterator[str]:
        for chunk in reply.opening():
            yield _event(chunk)
        try:
            async for piece in self.queue.pieces(stream):
                yield _event(reply.piece(piece))
        except Error as error:  # The status has gone out already.
            yield _event(Refusal.of(error).body)
            return
        for chunk in reply.closing(stream.completion, with_usage=asked.streams_usage):
            yield _event(chunk)
        yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
