"""What clients may ask for. A parameter that would change the answer is either honoured or refused."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rushlight.llm.defaults import Options
from rushlight.server.refusals import Refusal

_MOST_STOP_STRINGS = 16
_OPENAI_COMPLETION_TOKENS = 16

# Parameters that we do not implement, each with the values besides null at which it does nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
}
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
}


class _Record(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(strict=True, extra="allow")

    def refuse_extras(self, where: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            # `logprobs: 0` asks for something, though 0 equals False.
            idle = [x for x in _IDLE.get(name, ()) if isinstance(x, bool) == isinstance(value, bool)]
            if value is not None and value not in idle and name not in _HARMLESS:
                message = f"{where}{name:.60} is not supported with this value; leave it out"
                raise Refusal(400, message, code="unsupported_parameter", param=f"{where}{name:.60}")


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(_Record):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] | str
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generation(_Record):
    """What both endpoints take. The model checks the ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=_MOST_STOP_STRINGS)] | str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            # The other parts of a location name the members of a union.
            path = [str(part) for part in first["loc"] if isinstance(part, int) or part in _FIELDS]
            param = ".".join(path) or None
            raise Refusal(400, f"{param or 'the body'} is not valid: {first['msg']}", param=param) from None
        parsed.refuse_extras()
        return parsed

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def given(self) -> Any:
        """The messages or the prompt, as `LLM.stream` takes them."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `LLM.stream`."""
        return self.model_dump(include={*Options.__annotations__, "chat_template_kwargs"})


class Chat(Generation):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None

    def given(self) -> Any:
        for number, message in enumerate(self.messages):
            message.refuse_extras(f"messages.{number}.")
        return [message.for_template() for message in self.messages]

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options


class Continuation(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = _OPENAI_COMPLETION_TOKENS

    def given(self) -> Any:
        if isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt):
            return self.prompt
        if len(self.prompt) > 1:
            message = "several prompts in one request are not supported; send one request for each"
            raise Refusal(400, message, code="unsupported_parameter", param="prompt")
        return self.prompt[0]


_FIELDS = {name for model in (Chat, Continuation, _Message, _Part) for name in model.model_fields}
