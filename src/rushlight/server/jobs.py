"""A request that has been checked, and is ready to run."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rushlight.server.refusals import Refusal

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Job:
    """It knows nothing of HTTP, so that a batch file's lines are answered as a client's requests are."""

    media_type = "application/json"
    is_streamed = False

    def __init__(self, model: str) -> None:
        self.model = model
        self.is_closed = False
        self.first_token_at: float | None = None
        """By `time.monotonic`."""

    def parts(self) -> Sequence[Iterable[Json]]:
        """The work, which is done by reading each to its end. Threads may read them together.

        They give the events of a stream.
        """
        raise NotImplementedError

    def body(self) -> bytes:
        """The whole reply, once every part has ended."""
        raise NotImplementedError

    @property
    def usage(self) -> Usage:
        """So far."""
        return Usage()

    def close(self) -> None:
        """Make the parts end soon. Any thread may call it, and it does not wait."""
        self.is_closed = True

    def opening(self) -> Iterator[str]:
        """What a stream starts with."""
        yield from ()

    def event(self, content: Json) -> str:
        return f"data: {json.dumps(content)}\n\n"

    def closing(self) -> Iterator[str]:
        yield "data: [DONE]\n\n"

    def failing(self, refusal: Refusal) -> Iterator[str]:
        """What a stream ends with in place of `closing`."""
        yield self.event(refusal.body)


class WholeJob(Job):
    """One that is never streamed."""

    def work(self) -> None:
        raise NotImplementedError

    def parts(self) -> Sequence[Iterable[Json]]:
        def part() -> Iterator[Json]:
            self.work()
            yield from ()

        return [part()]


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"
