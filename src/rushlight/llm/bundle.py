"""Bundling a language model with its chat page."""

from __future__ import annotations

import json
import os

from rushlight.api.bundle import PROFILES, bundle_plans
from rushlight.core.batch import METHOD, OUTPUTS, Place, Segment, Settings
from rushlight.core.errors import InputError
from rushlight.llm.chat.turn import Chat
from rushlight.llm.npm import library_files
from rushlight.llm.source import Source
from rushlight.plan.profile import INTEGER


def bundle_llm(source: Source, folder: str | os.PathLike[str]) -> None:
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise InputError("a chat page needs a tokenizer; name one with tokenizer= (--tokenizer)")
    template = tokenizer.template
    request = source.reply_request({}) if template else source.request({})
    decoders = {profile: source.compile(profile, 1) for profile in (PROFILES[0], INTEGER, *PROFILES[1:])}
    if not decoders[INTEGER].plan.profile.integer_dots:  # Its weights are floats.
        del decoders[INTEGER]
    layouts = [decoder.layout for decoder in decoders.values()]
    settings = {
        "name": source.name,
        "context": source.context,
        "template": template and template.source,
        "special_tokens": template.special_tokens if template else {},
        "sampling": request.sampling.settings((0, 0), 0)._asdict(),
        "max_tokens": request.max_tokens,
        "stop_ids": sorted(request.stop_ids),
        "stop_strings": request.stop_strings,
        "thinking": _thinking(Chat(tokenizer, source.context)),
        "decoder": {
            "method": METHOD,
            "inputs": decoders[PROFILES[0]].inputs,
            "outputs": OUTPUTS,
            "columns": {"places": Place._fields, "segments": Segment._fields, "settings": Settings._fields},
            # What holds for every plan: how far a ring can go back, and the count of recurrent states.
            "rewind": min((layout.rewind for layout in layouts if layout.rewind is not None), default=None),
            "suppressed": sorted(request.sampling.suppressed),
            "snapshots": layouts[0].snapshots,
        },
    }
    files = {
        "chat.json": json.dumps(settings, indent=2).encode(),
        "tokenizer.json": tokenizer.backend.to_str().encode(),
        **library_files(),
    }
    bundle_plans(
        lambda profile: (decoders[profile].plan, decoders[profile].weights), folder, "chat", files, decoders
    )


def _thinking(chat: Chat) -> dict[str, object]:
    opening, closing = chat.dialect.thinking
    marks = {"opening": opening.strip(), "closing": closing, "before_answer": chat.dialect.before_answer}
    used = {str(number): text for number, text in chat.markers.items() if text in "".join(marks.values())}
    return {**marks, "markers": used}
