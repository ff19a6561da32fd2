"""A batch's requests and results, each one line of JSON."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from rushlight.core.errors import InputError
from rushlight.server.jobs import Json, new_id
from rushlight.server.paths import JSON_REQUESTS
from rushlight.server.refusals import Refusal

ID_PREFIX = "batch_req_"


class Result(NamedTuple):
    id: str
    text: str
    has_failed: bool


class Line(NamedTuple):
    id: str
    """A digest of the line, so a result is known for its request's even after other lines have changed."""
    custom_id: str | None
    url: str = ""
    body: str = ""
    fault: str | None = None
    """Why it is not a request at all."""

    def answered(self, body: bytes) -> Result:
        return self._result(200, from_json(body), None)

    def refused(self, refusal: Refusal) -> Result:
        fields = refusal.body["error"]
        error = {"code": fields["code"] or fields["type"], "message": fields["message"]}
        return self._result(refusal.status, refusal.body, error)

    def rejected(self) -> Result:
        return self._result(None, None, {"code": "invalid_line", "message": self.fault})

    def _result(self, status: int | None, body: object, error: Json | None) -> Result:
        response = status and {"status_code": status, "request_id": new_id("req_"), "body": body}
        record = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        # Some readers end a line at U+2028 or U+0085, so all that is not ASCII is escaped.
        return Result(self.id, to_json(record, ensure_ascii=True).decode(), error is not None)


def read_lines(path: Path) -> Iterator[Line]:
    if not path.is_file():  # It is read twice, which a pipe cannot be.
        raise InputError(f"{path} is not a file; give a JSONL file with a request on each line")
    first_uses: dict[str, int] = {}
    # Bytes that are not UTF-8 spoil only their own line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(map(str.strip, file), 1):
            if text:
                yield _line(number, text, first_uses)


def _line(number: int, text: str, first_uses: dict[str, int]) -> Line:
    def faulty(fault: str, custom_id: str | None = None) -> Line:
        return Line(_id(f"{number} {fault} {text}"), custom_id, fault=f"line {number} {fault}")

    try:
        fields: Any = from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        return faulty("is not UTF-8 text; save the file as UTF-8")
    except ValueError as error:
        return faulty(f"is not JSON: {str(error).replace('line 1 column', 'column')}")
    if not isinstance(fields, dict) or not isinstance(custom_id := fields.get("custom_id"), str):
        return faulty('must be like {"custom_id": "1", "method": "POST", "url": "...", "body": {...}}')
    if first_uses.setdefault(custom_id, number) != number:
        return faulty(f"repeats the custom_id {custom_id!r:.80} of line {first_uses[custom_id]}")
    if fields.get("method", "POST") != "POST" or fields.get("url") not in list(JSON_REQUESTS):
        return faulty(f"must have the method POST and one of the urls {', '.join(JSON_REQUESTS)}", custom_id)
    if not isinstance(body := fields.get("body"), dict) or body.get("stream"):
        return faulty("must have an object as its body, which does not ask for a stream", custom_id)
    return Line(_id(text), custom_id, fields["url"], to_json(body).decode())


def _id(text: str) -> str:
    return ID_PREFIX + hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).hexdigest()
