"""A model's tensors by their names in a Transformers checkpoint, whatever container they come from."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Sequence

from rushlight.checkpoints.cache_file import CacheFile
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import InputError, UnsupportedError
from rushlight.core.parts import Part
from rushlight.quant import BLOCK, WeightFormat
from rushlight.quant.grouped import INT4, INT8

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ENCODER_TENSORS = r"(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\..*"
"""Matches those of a multimodal checkpoint that its text model does not read."""

# More threads than this only queue for the interpreter's lock.
THREADS = min(6, os.cpu_count() or 1)

Form = WeightFormat | DType
"""How a tensor lies on the device: quantised, or as floats."""
Shape = tuple[int, ...]

FORMS: dict[str, Form] = {"int4": INT4, "int8": INT8, "f16": DType.F16, "f32": DType.F32}
"""What `weights=` may name."""


class Tensors:
    """Nothing is read until it is uploaded."""

    def __contains__(self, name: str) -> bool:
        raise NotImplementedError

    def form(self, name: str, shape: Shape, *, is_matrix: bool) -> Form:
        """It raises if the tensor is missing or has another shape. Only a matrix may be less than f32."""
        raise NotImplementedError

    def read(self, part: Part) -> Array:
        """Its elements in order, in any shape. int4 is packed."""
        raise NotImplementedError

    def unused(self, used: Collection[str]) -> list[str]:
        """The tensors that a model should have asked for and did not, as the container names them."""
        return []

    def cache_entry(self) -> CacheFile | None:
        """What stands for these tensors in the cache folder, beside which their plans are kept."""
        return None

    def require_all_used(self, used: Collection[str]) -> None:
        """A model that leaves a tensor out would run, and be wrong."""
        if spare := self.unused(used):
            raise UnsupportedError(f"it holds {some(spare)}, for which its configuration has no use")


def text_name(name: str) -> str:
    """What a tensor of a multimodal checkpoint would be called in a checkpoint of its text model alone."""
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)


def parts_of(name: str, shape: Shape, form: Form) -> list[Part]:
    """A tensor is seen as a matrix whose rows are its last axis."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    if isinstance(form, DType):
        return [Part(name, "values", form, columns, 0, rows)]
    return [
        Part(name, plane.name, plane.dtype, plane.shape(rows, columns)[1], 0, rows) for plane in form.planes
    ]


def chosen_form(choice: str | None, parameters: int) -> Form:
    """What `weights=` names. Small models lose the most to 4 bits, and have the least need of them."""
    if choice is None:
        return INT8 if parameters < 10**9 else INT4
    if not isinstance(choice, str) or choice not in FORMS:
        raise InputError(f"weights must be one of {', '.join(FORMS)}, not {choice!r}")
    return FORMS[choice]


def fitting_form(chosen: Form, shape: Shape, *, is_matrix: bool) -> Form:
    """Gains and biases stay f32, and a matrix whose rows are not whole blocks is kept in f16."""
    if not is_matrix:
        return DType.F32
    return DType.F16 if isinstance(chosen, WeightFormat) and shape[-1] % BLOCK else chosen


def row_ranges(part: Part, rows_at_once: int) -> list[slice]:
    step = max(1, rows_at_once)
    return [slice(start, min(start + step, part.stop)) for start in range(part.start, part.stop, step)]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
