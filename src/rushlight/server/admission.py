"""Who may ask, and how much they may send."""

from __future__ import annotations

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from rushlight.server.refusals import Refusal

_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")

SMALL_BODY = 64 << 10
"""The HTTP server buffers this much for any connection, so such a body needs no accounting."""
_JSON_BYTES, _RECORDING_BYTES = 2 << 20, 25 << 20
_LARGEST_BODIES_AT_ONCE = 32
_SILENT_SECONDS = 30.0


@dataclass
class Admission:
    api_key: str | None = None
    most_body_bytes: int | None = None
    """By default it depends on the endpoint."""
    origins: Collection[str] = ()
    """The sites whose pages may call, or "*"."""
    _held: float = 0
    """The bodies in memory, each as a fraction of its limit."""

    def check(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if self.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self.api_key.encode()):
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        # Any site that the user visits can make their browser post to this machine.
        elif origin and not _LOCAL_PAGE.fullmatch(origin) and {origin, "*"}.isdisjoint(self.origins):
            message = "requests from other sites' pages need a server started with --cors or --api-key"
            raise Refusal(403, message)

    @asynccontextmanager
    async def body(self, request: Request, *, is_recording: bool) -> AsyncIterator[bytes]:
        """It counts what arrives, since a client need not declare a length."""
        limit = self.most_body_bytes or (_RECORDING_BYTES if is_recording else _JSON_BYTES)
        parts, size, share, arriving = [], 0, 0.0, request.stream()
        try:
            while part := await _next_part(arriving):
                parts.append(part)
                size += len(part)
                if size > limit:
                    message = f"the body is over the limit of {limit} bytes (--max-body)"
                    raise Refusal(413, message, code="request_too_large")
                if size > SMALL_BODY:
                    self._held += size / limit - share
                    share = size / limit
                    if self._held > _LARGEST_BODIES_AT_ONCE:
                        message = "too many large requests are arriving; try again shortly"
                        raise Refusal(429, message, code="queue_full")
            parts = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held -= share


async def _next_part(arriving: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(_SILENT_SECONDS):  # A stalled upload must give its share back.
            return await anext(arriving, b"")
    except TimeoutError:
        raise Refusal(408, f"no more of the body came for {_SILENT_SECONDS:g} seconds") from None
    except ClientDisconnect:
        raise Refusal(400, "the body was cut short") from None
