"""Fuses a linear layer with the cross-entropy of its logits, where those would be too many to hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MOST_LOGITS = 1 << 25
"""As f32, they fill the smallest binding that a device may have."""

_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor labels, int most_rows, bool trains_weight)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


def _loss_and_gradients(x: Any, weight: Any, bias: Any, labels: Any, *_: object) -> tuple[Any, ...]:
    """The summed loss, then the gradients of x, the weight and the bias. Negative labels are ignored."""
    logits, counts = functional.linear(x, weight, bias), (labels >= 0)[:, None]
    dy = (logits.softmax(1) - functional.one_hot(labels.clamp(min=0), weight.shape[0])) * counts
    loss = functional.cross_entropy(logits, labels.clamp(min=-1), ignore_index=-1, reduction="sum")
    return loss, dy @ weight, dy.T @ x, dy.sum(0)


def _shapes(x: Any, weight: Any, *_: object) -> tuple[Any, ...]:
    return tuple(x.new_empty(shape) for shape in ((), x.shape, weight.shape, weight.shape[:1]))


def _keep_gradients(ctx: Any, inputs: object, output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, scale: Any, *_: object) -> tuple[Any, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return *(gradient * scale if is_needed else None for gradient, is_needed in pairs), None, None, None


linear_cross_entropy = torch.library.custom_op(
    "rushlight::linear_cross_entropy", _loss_and_gradients, mutates_args=(), schema=_SCHEMA
)
linear_cross_entropy.register_fake(_shapes)
linear_cross_entropy.register_autograd(_backward, setup_context=_keep_gradients)


class _Linear(NamedTuple):
    result: Any
    input: Any
    weight: Any
    bias: Any = None

    @property
    def versions(self) -> list[int]:
        """They count the changes in place."""
        return [x._version for x in self if x is not None]

    def made(self, logits: Any) -> bool:
        """Whether `logits` are its result, seen as a matrix."""
        ours, theirs = (x if x._base is None else x._base for x in (self.result, logits))
        if ours is not theirs or logits.grad_fn is None or logits.dim() != 2 or self.weight.dim() != 2:
            return False
        sizes = (logits.numel(), self.result.numel()), (logits.shape[1], self.weight.shape[0])
        return logits.is_contiguous() and all(statically_known_true(a == b) for a, b in sizes)


class FusingLosses(TorchFunctionMode):  # type: ignore[misc]
    """The linear layer is traced as well, and is dropped later if nothing else reads it."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[_Linear, list[int]] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.cross_entropy and (loss := self._fused(*args, **kwargs)) is not None:
            return loss
        result = function(*args, **kwargs)
        if function is functional.linear:
            layer = _Linear(result, *args, **kwargs)
            self._latest = layer, layer.versions
        return result

    def _fused(self, logits: Any, target: Any, *, ignore_index: int, reduction: str, **options: Any) -> Any:
        is_plain = all(x is None or (isinstance(x, float) and x == 0) for x in options.values())
        if self._latest is None or not is_plain or reduction == "none" or target.dtype != torch.int64:
            return None
        layer, versions = self._latest
        is_few = statically_known_true(logits.numel() <= MOST_LOGITS)
        if is_few or not layer.made(logits) or layer.versions != versions:
            return None
        (classes, width), counts = layer.weight.shape, target != ignore_index
        # Any other negative label becomes one that is out of range, and so still fails.
        labels = torch.where(counts, torch.where(target < 0, classes, target), -1)
        operands = layer.input.reshape(-1, width), layer.weight, layer.bias, labels
        total = linear_cross_entropy(*operands, max(1, MOST_LOGITS // classes), layer.weight.requires_grad)[0]
        return total / counts.sum() if reduction == "mean" else total
