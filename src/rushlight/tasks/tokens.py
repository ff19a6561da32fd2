"""From texts, or pairs of them, to the tokens that an encoder sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from tokenizers import normalizers

from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from rushlight.core.errors import FormatError, InputError


@dataclass(frozen=True, slots=True)
class Tokens:
    """One text, or one pair, as the model sees it."""

    ids: list[int]
    """With the prompt and the special tokens."""
    truncated: bool
    """Whether the text was cut to fit."""
    prompt_length: int = 0
    """How many of the first tokens are left out of pooling."""
    second_start: int | None = None
    """Where the tokens of type 1 start, which are the second text of a pair."""


class TextTokenizer:
    """It cuts texts to a limit as the `tokenizers` library would, and says which it has cut."""

    def __init__(self, repository: Repository, *, lower_case: bool = False) -> None:
        if (tokenizer := read_tokenizer(repository)) is None:
            raise repository.lacks("it has no tokenizer.json", "save the tokenizer beside the model")
        self.backend = backend = tokenizer.backend
        self._encode = tokenizer.encode
        if lower_case:
            steps = [normalizers.Lowercase(), backend.normalizer]
            backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.before, self.after = self._special_tokens(None)
        """The special tokens around one text."""

    def texts(self, texts: Sequence[str], limit: int, prompt_length: int = 0) -> list[Tokens]:
        room = limit - len(self.before) - len(self.after)
        return [
            Tokens([*self.before, *ids[:room], *self.after], len(ids) > room, prompt_length)
            for ids in self._plain(texts)
        ]

    def prompt_length(self, prompt: str) -> int:
        return len(self.before) + len(self._plain([prompt])[0]) if prompt else 0

    def pairs(self, first: str, seconds: Sequence[str], limit: int) -> list[Tokens]:
        """The longer of the two is cut first."""
        before, between, after = self._special_tokens("a")
        room, pairs = limit - len(before) - len(between) - len(after), []
        has_types = any(self.backend.encode("a", "a").type_ids)
        a, *others = self._plain([first, *seconds])
        for b in others:
            shorter = min(len(a), len(b), room // 2)
            kept_a, kept_b = (shorter, room - shorter) if len(a) <= len(b) else (room - shorter, shorter)
            start = [*before, *a[:kept_a], *between]
            ids, truncated = [*start, *b[:kept_b], *after], len(a) + len(b) > room
            pairs.append(Tokens(ids, truncated, second_start=len(start) if has_types else None))
        return pairs

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return [one.ids for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception:  # One at a time, the text at fault raises an error that names the cause.
            return [self._encode(text, add_special_tokens=False) for text in texts]

    def _special_tokens(self, second: str | None) -> list[list[int]]:
        """Those before and after a text, and if there is a `second`, between the two."""
        encoding = self.backend.encode("a", second)
        gaps: list[list[int]] = [[]]
        for text, run in groupby(zip(encoding.sequence_ids, encoding.ids, strict=True), lambda x: x[0]):
            if text is None:
                gaps[-1] += [token for _, token in run]
            else:
                gaps.append([])
        if len(gaps) != (3 if second else 2):
            raise FormatError("its tokenizer gives no token for the text 'a'; check tokenizer.json")
        return gaps


def as_list(name: str, items: object) -> list[object]:
    if isinstance(items, str | bytes | dict) or not isinstance(items, Iterable):
        remedy = "; put a single one in a list" if isinstance(items, str) else ""
        raise InputError(f"{name} must be a list of strings, not {type(items).__name__}{remedy}")
    return list(items)
