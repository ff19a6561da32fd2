"""ExecuTorch's `adamw_step` returns the tensors that it changes, so PyTorch cannot make it functional."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.frontends.export.editing import Draft

_SCHEMA = (
    "(Tensor param, Tensor m, Tensor v, Tensor grad, float lr, float beta1, float beta2, float eps, "
    "float weight_decay, float bias_correction1, float bias_correction2) -> (Tensor, Tensor, Tensor)"
)


def _on_copies(*arguments: Any) -> Any:
    return torch.ops.et_vk.adamw_step(*(x.clone() for x in arguments[:3]), *arguments[3:])


adamw_step = torch.library.custom_op("rushlight::adamw_step", _on_copies, mutates_args=(), schema=_SCHEMA)
adamw_step.register_fake(lambda *arguments: tuple(map(torch.empty_like, arguments[:3])))


def with_functional_steps(program: ExportedProgram) -> ExportedProgram:
    """Each step works on copies, which are then assigned."""
    if not any(map(_is_step, program.graph.nodes)):
        return program
    draft = Draft(program)
    for node in list(filter(_is_step, draft.graph.nodes)):
        with draft.graph.inserting_before(node):
            results = draft.call(torch.ops.rushlight.adamw_step.default, *node.args)
            news = [draft.call(operator.getitem, results, position) for position in range(3)]
            assigned = [
                draft.call(torch.ops.aten.copy_.default, *pair) for pair in zip(node.args, news, strict=False)
            ]
        for user in list(node.users):
            user.replace_all_uses_with(assigned[user.args[1]])
            draft.graph.erase_node(user)
        draft.graph.erase_node(node)
    return draft.finish()


def _is_step(node: torch.fx.Node) -> bool:
    return str(node.target) == "et_vk.adamw_step.default"
