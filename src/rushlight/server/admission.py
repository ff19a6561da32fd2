"""Who may ask, and how much they may send."""

from __future__ import annotations

import hmac
import re
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from rushlight.server.refusals import Refusal

_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


@dataclass(frozen=True)
class Admission:
    api_key: str | None
    most_body_bytes: int

    def check(self, request: Request) -> None:
        if self.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self.api_key.encode()):
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        # Any site that the user visits can make their browser post to this machine.
        elif (origin := request.headers.get("origin")) and not _LOCAL_PAGE.fullmatch(origin):
            raise Refusal(403, "requests from other sites' pages need a server started with --api-key")

    async def read_body(self, request: Request) -> bytes:
        """It counts what arrives, since a client need not declare a length."""
        body = bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > self.most_body_bytes:
                    message = f"the body is over the limit of {self.most_body_bytes} bytes (--max-body)"
                    raise Refusal(413, message, code="request_too_large")
        except ClientDisconnect:
            raise Refusal(400, "the body was cut short") from None
        return bytes(body)
