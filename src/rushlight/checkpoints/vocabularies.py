"""The files that can hold a checkpoint's vocabulary, each read into the `tokenizers` library."""

from __future__ import annotations

import re
from dataclasses import replace

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from rushlight.checkpoints import bpe
from rushlight.checkpoints.repository import Repository
from rushlight.core.errors import FormatError
from rushlight.formats.sentencepiece import Piece, SentencePiece, TokenType, read_sentencepiece


def from_tokenizer_json(repository: Repository) -> Tokenizer | None:
    text = repository.json_text("tokenizer.json")
    return None if text is None else Tokenizer.from_str(text)


def from_vocab_json(repository: Repository) -> Tokenizer | None:
    vocabulary, merges = repository.json("vocab.json"), repository.text("merges.txt")
    if vocabulary is None or merges is None:
        return None
    if not merges:
        raise FormatError("merges.txt is empty; download it again")
    lines = [line for line in map(str.strip, merges.split("\n")) if line and not line.startswith("#version")]
    return Tokenizer(bpe.listed_bpe(vocabulary, lines))


def from_vocab_txt(repository: Repository) -> Tokenizer | None:
    if (text := repository.text("vocab.txt")) is None:
        return None
    lines = text.removesuffix("\n").split("\n")
    return Tokenizer(models.WordPiece({line.rstrip(): number for number, line in enumerate(lines)}))


def find_sentencepiece(repository: Repository, file: str) -> SentencePiece | None:
    """None also for tiktoken's format, which goes by the same name."""
    data = repository.read(file)
    if data is None or re.match(rb"[\w+/=]+ 0\r?\n", data):
        return None
    try:
        return read_sentencepiece(data)
    except FormatError as error:
        raise FormatError(f"{file} cannot be read: {error}; download it again") from error


def bpe_by_id(model: SentencePiece) -> Tokenizer:
    """Transformers' Llama and Gemma classes ignore the scores, and rank the merges by id."""
    vocabulary = {piece.text: number for number, piece in enumerate(model.pieces)}
    return Tokenizer(models.BPE(vocabulary, list(bpe.derived_merges(vocabulary, vocabulary))))


def fairseq_unigram(model: SentencePiece, special_tokens: dict[str, str]) -> Tokenizer:
    """XLM-RoBERTa puts four tokens of its own in place of the first three, and one more at the end."""
    *first, last = [(special_tokens[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk", "mask")]
    pieces = [(piece.text, piece.score) for piece in model.pieces[3:]]
    backend = Tokenizer(models.Unigram([*first, *pieces, last], unk_id=3))
    if model.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(model.precompiled_charsmap)
    return backend


def as_sentencepiece(model: SentencePiece, renamed: dict[int, str], *, legacy: bool) -> Tokenizer:
    """The file's own behaviour. With `legacy`, a space goes before the text after each added token too."""
    kept = {piece.text for number, piece in enumerate(model.pieces) if number not in renamed}
    pieces = [
        replace(piece, text=renamed[number]) if number in renamed and renamed[number] not in kept else piece
        for number, piece in enumerate(model.pieces)
    ]
    whole = sorted((piece.text for piece in pieces if piece.type == TokenType.USER_DEFINED), key=len)
    backend = Tokenizer(_model(model, pieces, ignore_merges=bool(whole)))

    steps: list[normalizers.Normalizer] = []
    if model.precompiled_charsmap:
        steps.append(normalizers.Precompiled(model.precompiled_charsmap))
    if model.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    steps.append(normalizers.Replace(" ", bpe.SPACE))
    cuts = [bpe.split("|".join(map(re.escape, reversed(whole))))] if whole else []
    if model.add_dummy_prefix:
        cuts.insert(0, pre_tokenizers.Metaspace(prepend_scheme="always" if legacy else "first", split=False))
        if legacy:  # Metaspace adds no space where there is one already.
            steps.append(normalizers.Replace(Regex(rf"\A{bpe.SPACE}"), bpe.SPACE * 2))
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(cuts)
    backend.decoder = bpe.sentencepiece_decoder(has_prefix_space=model.add_dummy_prefix)
    return backend


def _model(model: SentencePiece, pieces: list[Piece], *, ignore_merges: bool) -> models.Model:
    vocabulary = {piece.text: number for number, piece in enumerate(pieces)}
    unknown = model.special_tokens.get("unk_token", "")
    if model.is_unigram:
        return models.Unigram([(p.text, p.score) for p in pieces], vocabulary[unknown], model.byte_fallback)
    scores = {piece.text: piece.score for piece in pieces if piece.type == TokenType.NORMAL}
    merges = list(bpe.derived_merges(sorted(scores, key=lambda text: -scores[text]), scores))
    options = {"byte_fallback": model.byte_fallback, "ignore_merges": ignore_merges}
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, **options)
