"""The models that requests may name."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rushlight.api.device import Device
from rushlight.core.errors import Error
from rushlight.llm.model import LLM
from rushlight.server.jobs import Json
from rushlight.server.refusals import Refusal

M = TypeVar("M")


@dataclass(frozen=True, eq=False)
class Served(Generic[M]):
    name: str
    model: M
    turn: threading.Lock = field(default_factory=threading.Lock)
    """A model that takes one call at a time is waited for here, so that a closed job can still back out."""
    waiting: list[Any] = field(default_factory=list)
    """The jobs that whoever has the turn may run along with its own."""


class Catalog:
    def __init__(self, models: Mapping[str, Any], device: Device, split_reasoning: bool = False) -> None:
        """`split_reasoning` keeps thinking out of `content` even in a plain chat completion."""
        self.served = {name: Served(name, model) for name, model in models.items()}
        self.split_reasoning = split_reasoning
        self._device = device
        self._created = int(time.time())
        language_models = [model for model in models.values() if isinstance(model, LLM)]
        self.longest_context = max((llm.context for llm in language_models), default=0)
        self.lanes = sum(llm._engine.layout.lanes for llm in language_models)
        """How many generations can run at once."""

    @property
    def is_gpu_lost(self) -> bool:
        return self._device._gpu.lost

    def warm_up(self) -> None:
        """Reading a vocabulary holds Python's lock for up to a second, which would stall every client."""
        for served in self.served.values():
            if isinstance(served.model, LLM):
                with suppress(Error):  # Only the requests that need it are refused.
                    served.model._vocabulary()

    def find(self, kind: type[M], name: str | None) -> Served[M]:
        """The only model of a kind answers to any name, since clients often have one built in."""
        found = {known: served for known, served in self.served.items() if isinstance(served.model, kind)}
        if len(found) == 1:
            return next(iter(found.values()))
        if name in found:
            return found[name]
        if found:
            message = f"model must be one of {', '.join(found)}"
        else:
            message = f"no model here is of the kind that this needs ({kind.__name__}); start with one"
        raise Refusal(404, message, code="model_not_found", param="model")

    def card(self, name: str) -> Json:
        if name not in self.served:
            which = "the only model here is" if len(self.served) == 1 else "the models here are"
            raise Refusal(404, f"{which} {', '.join(self.served)}", code="model_not_found", param="model")
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "rushlight"}
        model = self.served[name].model
        length = model.context if isinstance(model, LLM) else getattr(model, "max_seq_length", None)
        # OpenAI has no such field. Clients know these names from OpenRouter and from vLLM.
        return card | (dict.fromkeys(("context_length", "max_model_len"), length) if length else {})
