"""Reading a request's body. A parameter that would change the answer is either honoured or refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from rushlight.server.catalog import Catalog
from rushlight.server.jobs import Job
from rushlight.server.refusals import Refusal

T = TypeVar("T")
# It stops at the first wrong item. An error for each would take far more memory than the body does.
List = Annotated[list[T], Field(fail_fast=True)]

_MOST_VALUES = 100_000
"""In a body's JSON. A prompt may be token ids, so the longest context is allowed on top."""

# Parameters that some or all requests do not implement, with the values besides null that do nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("echo", "background", "stream"), (False,)),
    **dict.fromkeys(("tools", "functions", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "best_of": (1,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    "parsed",  # OpenAI's client adds it to a message, which programs then send back.
}
_UNSUPPORTED = "unsupported_parameter"


class Lenient(BaseModel):
    """An object whose other fields are bookkeeping."""

    model_config: ClassVar[ConfigDict] = ConfigDict(strict=True)


class Record(BaseModel):
    """An object whose other fields are refused, unless they do nothing."""

    model_config: ClassVar[ConfigDict] = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="after")
    def _refuse_extras(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            # `echo: 0` is not `echo: false`, though 0 equals False.
            idle = [x for x in _IDLE.get(name, ()) if isinstance(x, bool) == isinstance(value, bool)]
            if value is not None and value not in idle and name not in _HARMLESS:
                raise PydanticCustomError(_UNSUPPORTED, "{name} is not supported", {"name": name[:60]})
        return self


class Request(Record):
    is_recording: ClassVar[bool] = False

    model: str | None = None

    @classmethod
    def job(cls, body: bytes, content_type: str, catalog: Catalog) -> Job:
        """All the checking and tokenising. It is slow enough to need a thread."""
        values = cls.read(body, content_type, catalog)
        try:
            asked = cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(error, values) from None
        return asked.prepare(catalog)

    @classmethod
    def read(cls, body: bytes, content_type: str, catalog: Catalog) -> object:
        """As JSON whatever its stated type, since `curl -d` calls everything a form."""
        return _read_json(body, _MOST_VALUES + catalog.longest_context)

    def prepare(self, catalog: Catalog) -> Job:
        raise NotImplementedError


def _read_json(body: bytes, most_values: int) -> Any:
    """Parsing holds Python's lock and can take 30 times the body's size, so the values are counted first."""
    if len(body) > most_values and _has_more_values(body, most_values):
        message = f"the body has more than {most_values} JSON values; send less at a time"
        raise Refusal(400, message, code="request_too_large")
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None


def _has_more_values(body: bytes, most: int) -> bool:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * most:  # A value and its key have four at most.
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > most


def _refusal(error: ValidationError, values: object) -> Refusal:
    """Each member of a union reports an error. The one that got furthest is what the client meant."""
    found = [(_path(each["loc"], values, each["type"] == "missing"), each) for each in error.errors()]
    first_field = [(path, each) for path, each in found if path[:1] == found[0][0][:1]]
    path, first = max(first_field, key=lambda pair: (not pair[1]["type"].endswith("_type"), len(pair[0])))
    if first["type"] == _UNSUPPORTED:
        param = ".".join([*path, first["ctx"]["name"]])
        return Refusal.unsupported(param, f"{param} is not supported with this value; leave it out")
    param = ".".join(path)
    return Refusal(400, f"{param or 'the body'} is not valid: {first['msg']:.300}", param=param or None)


def _path(location: Sequence[int | str], value: Any, is_missing: bool) -> list[str]:
    """A location without the parts that name the members of unions."""
    path = []
    for step in location[: -1 if is_missing else None]:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_key or is_index:
            value = value[step]
            path.append(str(step))
    return [*path, str(location[-1])] if is_missing else path
