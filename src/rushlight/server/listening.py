"""The socket and the ASGI server on it."""

from __future__ import annotations

import asyncio
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from rushlight.core.errors import InputError

_SHUTDOWN_SECONDS = 2


def reserve(host: str, port: int) -> socket.socket:
    """A bound socket. It refuses connections until it is told to listen."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # Windows would let the option take a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host} port {port}: {error}; choose another --host or --port"
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class HttpServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it sets `stopping`, so that each open request can tell its client."""

    def __init__(self, app: ASGIApp, stopping: asyncio.Event) -> None:
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)
