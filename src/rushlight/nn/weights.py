"""A checkpoint's tensors as values of a graph, each asked for by name and shape where it is used."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from rushlight import ir
from rushlight.checkpoints.lora import Lora, LowRank
from rushlight.checkpoints.tensors import Form, Shape, Tensors, parts_of
from rushlight.core.dtypes import DType
from rushlight.core.parts import PartReader
from rushlight.ir import Value


class Weights:
    """The tensors of one module. `w["mlp"]` is those of a module within it, as Transformers names them."""

    def __init__(self, tensors: Tensors, lora: Lora | None = None) -> None:
        self.name = ""
        self.forms: dict[str, Form] = {}
        """Every tensor that has been asked for."""
        self._tensors = tensors
        self._lora = lora
        self._adapted: set[str] = set()

    def __getitem__(self, module: str | int) -> Weights:
        inner = copy.copy(self)
        inner.name = self._path(str(module))
        return inner

    def each(self, count: int) -> Iterator[Weights]:
        return (self[number] for number in range(count))

    def __contains__(self, name: str) -> bool:
        return self._path(name) in self._tensors

    def array(self, name: str, *shape: int) -> Value:
        """A gain, a bias or another small tensor, as f32."""
        [part] = parts_of(self._path(name), shape, self._form(name, shape, is_matrix=False))
        stored = ir.Constant(part.key, shape, DType.F32, PartReader(self._tensors.read, part))()
        return self.replacement(name, shape) or stored

    def matrix(self, name: str, *shape: int) -> Value:
        """A tensor that may be quantised along its last axis, as a matrix with those rows."""
        stored = self._stored_matrix(name, shape)
        return self.replacement(name, shape) or stored

    def tied_matrix(self, name: str, *shape: int) -> Value:
        """The matrix for a module that is tied to this one. A tie does not follow an adapter's copy."""
        if self._lora and self._lora.is_copy(self._path(name)):
            return self._stored_matrix(name, shape)
        return self.matrix(name, *shape)

    def replacement(self, name: str, shape: Shape) -> Value | None:
        """The tensor as an adapter has it, if it has it whole."""
        values = self._lora.replacement(self._path(name), shape, self._adapted) if self._lora else None
        return None if values is None else ir.constant(values)

    def low_rank(self, shape: Shape, *, is_embedding: bool = False) -> LowRank | None:
        """What an adapter adds to this module's weight."""
        if self._lora is None:
            return None
        find = self._lora.embedding_low_rank if is_embedding else self._lora.low_rank
        return find(self.name, shape, self._adapted)

    def require_all_used(self) -> None:
        self._tensors.require_all_used(self.forms)
        if self._lora:
            self._lora.require_all_used(self._adapted)

    def _stored_matrix(self, name: str, shape: Shape) -> Value:
        form = self._form(name, shape, is_matrix=True)
        planes = [
            ir.Constant(part.key, part.shape, part.dtype, PartReader(self._tensors.read, part))()
            for part in parts_of(self._path(name), shape, form)
        ]
        return planes[0] if isinstance(form, DType) else ir.dequantize_planes(form, planes)

    def _form(self, name: str, shape: Shape, *, is_matrix: bool) -> Form:
        path = self._path(name)
        self.forms[path] = self._tensors.form(path, shape, is_matrix=is_matrix)
        return self.forms[path]

    def _path(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name
