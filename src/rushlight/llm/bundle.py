"""Bundling a language model with its chat page."""

from __future__ import annotations

import json
import os
from dataclasses import asdict

from rushlight.api.bundle import bundle_plans
from rushlight.core.errors import InputError
from rushlight.llm.npm import library_files
from rushlight.llm.source import Source


def bundle_llm(source: Source, folder: str | os.PathLike[str]) -> None:
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise InputError("a chat page needs a tokenizer; name one with tokenizer= (--tokenizer)")
    template = tokenizer.template
    request = source.reply_request({}) if template else source.request({})
    settings = {
        "name": source.name,
        "context": source.context,
        "template": template and template.source,
        "special_tokens": template.special_tokens if template else {},
        "sampling": asdict(request.sampling) | {"is_greedy": request.sampling.is_greedy},
        "max_tokens": request.max_tokens,
        "stop_ids": sorted(request.stop_ids),
        "stop_strings": request.stop_strings,
    }
    files = {
        "chat.json": json.dumps(settings, indent=2).encode(),
        "tokenizer.json": tokenizer.backend.to_str().encode(),
        **library_files(),
    }
    bundle_plans(source.plan, folder, "chat", files)
