"""`rushlight.LLM`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, Unpack

from rushlight.api.device import Device, gpu_of
from rushlight.core.errors import InputError
from rushlight.llm import scheduler
from rushlight.llm.limits import OptionError
from rushlight.llm.reply import Completion
from rushlight.llm.sampling import check_number
from rushlight.llm.stream import Stream, finish_together
from rushlight.llm.text import Detokenizer

if TYPE_CHECKING:
    from rushlight.checkpoints.template import Messages, Variables
    from rushlight.checkpoints.tokenizer import Tokenizer
    from rushlight.core.dtypes import Array
    from rushlight.formats.files import File
    from rushlight.llm.chat.turn import Chat
    from rushlight.llm.defaults import ChatOptions, Options, Request
    from rushlight.llm.engine import Engine
    from rushlight.llm.grammar import Vocabulary
    from rushlight.llm.source import Name, Source
    from rushlight.runtime.gpu import Gpu
    from rushlight.runtime.results import Run

    Prompt = str | Sequence[int] | Array


_MOST_PARALLEL = 256
_CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")


class LLM:
    """A language model on a GPU. Threads may share one; their requests run together.

    Args:
        model: a Hugging Face name, a checkpoint's folder, a GGUF file, `"owner/repo:Q4_K_M"`, or a `.pte`
            from ExecuTorch's LLM exporter.
        revision: a branch, tag or commit on the Hugging Face Hub.
        lora: the folder or Hugging Face name of a PEFT adapter to apply.
        parallel: the most sequences in one step. By default 8, or fewer if layers need memory for each.
        data: the `.ptd` files that hold a `.pte`'s external weights.
        weights: "int4", "int8", "f16" or "f32". By default int8, and int4 from a billion parameters.
        context: the tokens that the KV cache holds, for all sequences. By default the model's own limit,
            up to 4,096.
        device: by default, one shared device on the best adapter.
        tokenizer: a Hugging Face name or a folder, in place of the model's own. A `.pte` needs one for text.
        kv_cache: "f16" or "f32".
        precision: "f16" rounds the operands of matrix products to f16.

    `chat`, `generate`, `stream` and `batch` take these options. One left out has the model's own default.

        max_tokens: the most tokens to generate. Otherwise the context is the limit.
        temperature: 0 always chooses the likeliest token.
        top_k, top_p, min_p: which tokens may be drawn. 0, 1 and 0 allow them all.
        repetition_penalty: above 1, it discourages the tokens of the prompt and of the text so far.
        presence_penalty, frequency_penalty: from -2 to 2, as OpenAI defines them.
        logit_bias: a dict from token ids to what is added to their logits, from -100 to 100.
        seed: makes the draws repeatable.
        stop: a string, or a list of them, before which the text ends.
        logprobs: give each token's log-probability, with this many of the likeliest, up to 20.
        json_schema, regex, grammar: the form that the answer must have. A grammar is written in Lark.

    A conversation also takes these, spelled as in OpenAI's API.

        tools, tool_choice, parallel_tool_calls: the functions that the model may call.
        reasoning_effort: "none" turns a model's thinking off, and "low", "medium" or "high" turns it on.
    """

    def __init__(
        self,
        model: Name,
        *,
        data: File | Sequence[File] | None = None,
        weights: str | None = None,
        context: int | None = None,
        device: Device | None = None,
        tokenizer: Name | None = None,
        kv_cache: str = "f16",
        precision: str = "f32",
        revision: str | None = None,
        lora: Name | None = None,
        parallel: int | None = None,
    ) -> None:
        if parallel is not None:
            check_number("parallel", parallel, 1, _MOST_PARALLEL, whole=True)
        gpu = gpu_of(device)  # It opens while the rest is imported and read.
        from rushlight.llm.source import read_source

        read = partial(
            read_source,
            model,
            revision=revision,
            lora=lora,
            data=data,
            weights=weights,
            context=context,
            tokenizer=tokenizer,
            kv_cache=kv_cache,
            precision=precision,
        )
        self._source, self._engine = self._load(gpu, read, parallel and int(parallel))
        self._known_vocabulary: Vocabulary | None = None
        self._reading_vocabulary = threading.Lock()

    @property
    def context(self) -> int:
        """How many tokens the KV cache holds."""
        return self._source.context

    @property
    def has_chat_template(self) -> bool:
        return self._source.tokenizer is not None and self._source.tokenizer.template is not None

    @property
    def last_run(self) -> Run:
        """Its `dispatches` are what the latest step really ran, each with `kernel` and `route`."""
        return self._engine.last_run

    def chat(
        self,
        messages: Messages,
        *,
        chat_template_kwargs: Variables | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """The assistant's reply to a list of `{"role": ..., "content": ...}`.

        `chat_template_kwargs` are further variables for the model's template, such as `enable_thinking`.
        """
        return _finish(self._reply(messages, chat_template_kwargs, options))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue a text or token ids, with no chat template. Without a tokenizer, `.text` is empty."""
        return _finish(self._continuation(prompt, options))

    def stream(
        self,
        messages_or_prompt: Messages | Prompt,
        *,
        chat_template_kwargs: Variables | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """As `chat` or `generate`, but giving the text in pieces. The arguments are checked at once."""
        given: Any = messages_or_prompt
        if _is_chat(given):
            return self._reply(given, chat_template_kwargs, options)
        if chat_template_kwargs is not None:
            raise InputError("a plain prompt has no chat template; leave chat_template_kwargs out")
        return self._continuation(given, options)

    def batch(
        self,
        requests: Iterable[Messages | Prompt],
        *,
        chat_template_kwargs: Variables | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """What `chat` or `generate` gives for each, in order. All are checked, and then run together."""
        is_one = isinstance(requests, str | bytes | Mapping) or _is_chat(requests)
        if is_one or not isinstance(requests, Iterable):
            raise InputError(
                "batch takes a list of prompts or of conversations; for one, use generate or chat"
            )
        streams = []
        for number, given in enumerate(requests):
            variables = chat_template_kwargs if _is_chat(given) else None
            try:
                streams.append(self.stream(given, chat_template_kwargs=variables, **options))
            except InputError as error:
                error.args = (f"in request {number} of the batch, {error}",)
                raise
        finish_together(self._engine, streams)
        return [stream.completion for stream in streams]

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """f32 `[vocabulary]`: the scores of the token after these ids alone."""
        prompt = _token_ids(ids)
        self._engine.check_prompt(prompt)
        # With nothing from the cache, not even their rounding depends on earlier calls.
        sequence = scheduler.Sequence(prompt, len(prompt) + 1, reuses_cache=False, wants_logits=True)
        list(self._engine.generate(sequence))
        assert sequence.logits is not None
        return sequence.logits

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be only part of a character."""
        check_number("token", token, 0, self._engine.runner.vocabulary - 1, whole=True)
        return self._vocabulary().token_bytes(int(token))

    def bundle(self, folder: Name) -> None:
        """Write a folder with a chat page that runs this model in a browser, from any static host.

        The folder must be new, empty, or an earlier bundle, which is then replaced.
        """
        from rushlight.llm.bundle import bundle_llm  # Only bundling needs its imports.

        bundle_llm(self._source, folder)

    def close(self) -> None:
        """Return the model's GPU memory."""
        self._engine.runner.executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, gpu: Gpu, read: Callable[..., Source], lanes: int | None) -> tuple[Source, Engine]:
        from rushlight.llm.loading import load

        return load(gpu, read, lanes)

    def _reply(self, messages: Messages, variables: Variables | None, options: ChatOptions) -> Stream:
        general: Any = {name: value for name, value in options.items() if name not in _CHAT_OPTIONS}
        chat, request = self._chat, self._source.reply_request(general)
        turn = chat.turn(messages, variables, options, request.format)
        self._check(turn.prompt, request)
        matcher = None
        if option := turn.constraint:
            vocabulary = self._vocabulary()
            matcher = vocabulary.matcher(option, turn.grammars(vocabulary.special_id))
        detokenizer = Detokenizer(chat.tokenizer.decode, [])
        return Stream(self._engine, turn.prompt, request, detokenizer, matcher, turn.parser)

    def _continuation(self, prompt: Prompt, options: Mapping[str, Any]) -> Stream:
        if misplaced := [name for name in _CHAT_OPTIONS if options.get(name) is not None]:
            raise OptionError(misplaced[0], "is for a conversation; give messages, and not a plain prompt")
        general: Any = {name: value for name, value in options.items() if name not in _CHAT_OPTIONS}
        request = self._source.request(general)
        ids = (
            self._tokenizer().encode(prompt, context=self.context)
            if isinstance(prompt, str)
            else _token_ids(prompt)
        )
        self._check(ids, request)
        matcher = None
        if answer := request.format:
            matcher = self._vocabulary().matcher(answer.option, [answer.definition])
            request = replace(request, stop_ids=request.stop_ids | self._vocabulary().stop_ids)
        has_text = self._source.tokenizer is not None or request.stop_strings
        decode = self._tokenizer().decode if has_text else lambda _: ""
        return Stream(self._engine, ids, request, Detokenizer(decode, ids), matcher)

    def _check(self, prompt: list[int], request: Request) -> None:
        self._engine.check_prompt(prompt)
        self._engine.check_bias(request.sampling.logit_bias)

    @cached_property
    def _chat(self) -> Chat:
        from rushlight.llm.chat.turn import Chat

        return Chat(self._tokenizer(), self.context)

    def _vocabulary(self) -> Vocabulary:
        """Reading it holds the GIL for a second or two, so a server asks for it before it listens."""
        from rushlight.llm.grammar import Vocabulary

        with self._reading_vocabulary:
            if self._known_vocabulary is None:
                backend, stop_ids = self._tokenizer().backend, self._source.reply_request({}).stop_ids
                self._known_vocabulary = Vocabulary(backend, self._engine.runner.vocabulary, stop_ids)
            return self._known_vocabulary

    def _tokenizer(self) -> Tokenizer:
        if self._source.tokenizer is None:
            raise InputError(
                "text needs a tokenizer, and this model came with no tokenizer.json; "
                "name one with tokenizer= (--tokenizer), or give token ids"
            )
        return self._source.tokenizer


class LongContextLLM(LLM):
    """For `chat` and `serve`, which need the room for tools and thinking."""

    def _load(self, gpu: Gpu, read: Callable[..., Source], lanes: int | None) -> tuple[Source, Engine]:
        from rushlight.llm.loading import load_with_long_context

        return load_with_long_context(gpu, read, lanes)


def _is_chat(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def _finish(stream: Stream) -> Completion:
    for _ in stream:
        pass
    return stream.completion


def _token_ids(given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(ids, list | tuple | range) and all(
        isinstance(i, Integral) and not isinstance(i, bool) for i in ids
    ):
        return [int(i) for i in ids]
    raise InputError(f"expected a flat list of token ids, not {given!r:.80}")
