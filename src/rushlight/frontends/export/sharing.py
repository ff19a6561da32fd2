"""Which tensors several methods have in common. Names do not tell: each names them from its own root."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.storage import has_memory
from rushlight.frontends.export.tensors import held_tensor, identity_of, mutated_targets, placeholders


@dataclass(frozen=True)
class Sharing:
    """What one method must know of the others, by its own names for its tensors."""

    names: Mapping[str, str] = field(default_factory=dict)
    """What all the methods call each."""
    states: frozenset[str] = frozenset()
    """Those that any method changes."""


def shared_tensors(
    programs: Mapping[str, ExportedProgram], written: Mapping[str, Iterable[torch.Tensor]]
) -> dict[str, Sharing]:
    """`written` are the module's own tensors that each method changes. Its program may hold copies."""
    used = {method: _used_tensors(program) for method, program in programs.items()}
    changed = [used[name].get(target) for name in programs for target in mutated_targets(programs[name])]
    states = {identity_of(tensor) for tensor in changed if tensor is not None}
    _refuse_overlaps(used, written)
    _warn_of_copies(used, states)

    names: dict[Hashable, str] = {}
    weights: defaultdict[Hashable, list[torch.Tensor]] = defaultdict(list)
    for method, tensors in used.items():
        for target, tensor in tensors.items():
            if (identity := identity_of(tensor)) in names:
                continue
            names[identity] = f"{method}.{target}"
            if identity not in states:  # Programs that were saved apart each bring a copy of a weight.
                alike = weights[target, tensor.shape, tensor.dtype]
                alike.append(tensor)
                twin = next((other for other in alike[:-1] if torch.equal(other, tensor)), tensor)
                names[identity] = names[identity_of(twin)]
    return {
        method: Sharing(
            {target: names[identity_of(tensor)] for target, tensor in tensors.items()},
            frozenset(target for target, tensor in tensors.items() if identity_of(tensor) in states),
        )
        for method, tensors in used.items()
    }


def _used_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    targets = [spec.target for node, spec in placeholders(program).items() if node.users]
    tensors = {x: held_tensor(program, x) for x in [*targets, *sorted(mutated_targets(program))]}
    return {target: tensor for target, tensor in tensors.items() if has_memory(tensor)}


def _refuse_overlaps(
    used: Mapping[str, Mapping[str, torch.Tensor]], written: Mapping[str, Iterable[torch.Tensor]]
) -> None:
    """Memory that one method changes and another uses must be the same one tensor in both."""
    views: defaultdict[int, defaultdict[str, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
    for method, tensors in used.items():
        for tensor in (*tensors.values(), *written[method]):
            views[tensor.untyped_storage().data_ptr()][method].add(identity_of(tensor))
    held = {method: set(map(identity_of, tensors.values())) for method, tensors in used.items()}
    for tensor in (tensor for tensors in written.values() for tensor in tensors):
        users, identity = views[tensor.untyped_storage().data_ptr()], identity_of(tensor)
        if len(users) > 1 and not all(seen == {identity} <= held[method] for method, seen in users.items()):
            raise UnsupportedError(
                f"the methods {' and '.join(users)} change or read views of one tensor's memory "
                f"(one has the shape {list(tensor.shape)}); register that tensor as one buffer, and slice it "
                "within each method"
            )


def _warn_of_copies(used: Mapping[str, Mapping[str, torch.Tensor]], states: set[Hashable]) -> None:
    """Two modules' own buffers look just like one buffer that has been through `torch.export.save`."""
    by_name: defaultdict[str, set[Hashable]] = defaultdict(set)
    for target, tensor in (item for tensors in used.values() for item in tensors.items()):
        by_name[target].add(identity_of(tensor))
    for target, identities in by_name.items():
        if len(identities) > 1 and identities & states:
            logging.getLogger("rushlight").warning(
                "rushlight: the methods have separate tensors named %s, so one does not see what another "
                "writes; to share it, export them from the same tensor",
                target,
            )
