"""`rushlight.LLM`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, Unpack

from rushlight.api.device import Device, gpu_of
from rushlight.core.errors import InputError
from rushlight.llm import scheduler
from rushlight.llm.sampling import check_number
from rushlight.llm.stream import Completion, Stream, finish_together
from rushlight.llm.text import Detokenizer

if TYPE_CHECKING:
    from rushlight.checkpoints.template import Messages, Variables
    from rushlight.checkpoints.tokenizer import Tokenizer
    from rushlight.core.dtypes import Array
    from rushlight.formats.files import File
    from rushlight.llm.defaults import Options
    from rushlight.llm.source import Name
    from rushlight.runtime.executor import Run

    Prompt = str | Sequence[int] | Array


_MOST_PARALLEL = 256


class LLM:
    """A language model on a GPU. Threads may share one; their requests run together.

    Args:
        model: a Hugging Face name, a checkpoint's folder, a GGUF file, `"owner/repo:Q4_K_M"`, or a `.pte`
            from ExecuTorch's LLM exporter.
        revision: a branch, tag or commit on the Hugging Face Hub.
        lora: the folder or Hugging Face name of a PEFT adapter to apply.
        parallel: the most sequences in one step. By default 8, or 1 if layers need memory for each.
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
        seed: makes the draws repeatable.
        stop: a string, or a list of them, before which the text ends.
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
        from rushlight.llm.engine import Engine
        from rushlight.llm.source import read_source

        self._source = read_source(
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
        self._engine = Engine(gpu, self._source.compile(gpu.profile, parallel and int(parallel)))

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
        self, messages: Messages, *, chat_template_kwargs: Variables | None = None, **options: Unpack[Options]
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
        **options: Unpack[Options],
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
        **options: Unpack[Options],
    ) -> list[Completion]:
        """What `chat` or `generate` gives for each, in order. All are checked, and then run together."""
        if (
            isinstance(requests, str | bytes | Mapping)
            or not isinstance(requests, Iterable)
            or _is_chat(requests)
        ):
            raise InputError(
                "batch takes a list of prompts or of conversations; for one, use generate or chat"
            )
        streams = []
        for number, given in enumerate(requests):
            variables = chat_template_kwargs if _is_chat(given) else None
            try:
                streams.append(self.stream(given, chat_template_kwargs=variables, **options))
            except InputError as error:
                raise type(error)(f"in request {number} of the batch, {error}") from error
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

    def _reply(self, messages: Messages, variables: Variables | None, options: Options) -> Stream:
        tokenizer, request = self._tokenizer(), self._source.reply_request(options)
        prompt = tokenizer.encode_chat(messages, variables)
        self._engine.check_prompt(prompt)
        return Stream(self._engine, prompt, request, Detokenizer(tokenizer.decode, []))

    def _continuation(self, prompt: Prompt, options: Options) -> Stream:
        request = self._source.request(options)
        ids = self._tokenizer().encode(prompt) if isinstance(prompt, str) else _token_ids(prompt)
        self._engine.check_prompt(ids)
        has_text = self._source.tokenizer is not None or request.stop_strings
        decode = self._tokenizer().decode if has_text else lambda _: ""
        return Stream(self._engine, ids, request, Detokenizer(decode, ids))

    def _tokenizer(self) -> Tokenizer:
        if self._source.tokenizer is None:
            raise InputError(
                "text needs a tokenizer, and this model came with no tokenizer.json; "
                "name one with tokenizer= (--tokenizer), or give token ids"
            )
        return self._source.tokenizer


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
