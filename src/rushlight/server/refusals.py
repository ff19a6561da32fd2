"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging
from typing import Any

from starlette.exceptions import HTTPException

from rushlight.core.errors import Error, InputError, PromptTooLongError
from rushlight.llm.limits import OptionError

LOG = logging.getLogger("rushlight.server")


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @staticmethod
    def of(error: Exception) -> Refusal:
        """An error that is not one of ours is a bug, so it is logged, and the client is told no more."""
        match error:
            case Refusal():
                return error
            case HTTPException():
                return Refusal(error.status_code, error.detail)
            case PromptTooLongError():  # Clients shorten a history on this code.
                return Refusal(400, str(error), code="context_length_exceeded")
            case OptionError():
                return Refusal(400, str(error), param=error.option)
            case InputError():
                return Refusal(400, str(error))
            case Error():
                return Refusal(500, str(error))
        LOG.error("a request failed unexpectedly", exc_info=error)
        return Refusal(500, "the server failed; its log has the cause")

    @staticmethod
    def unsupported(param: str, message: str) -> Refusal:
        return Refusal(400, message, code="unsupported_parameter", param=param)

    @property
    def body(self) -> dict[str, Any]:
        kinds = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
