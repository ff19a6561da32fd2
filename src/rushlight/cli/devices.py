"""`rushlight devices`."""

from __future__ import annotations

import math

from rushlight.cli.text import in_units


def devices() -> None:
    """List the adapters, with their numbers and limits. A star marks the default."""
    from rushlight.runtime.adapters import all_adapters, choose_adapter

    choose_adapter(None, None)  # It says what to install if there is no adapter, or no GPU.
    for number, adapter in enumerate(all_adapters()):
        profile = adapter.profile("native", {})
        features = {"f16": profile.f16, "subgroups": profile.subgroups, "matrices": profile.matrix_lanes}
        print(f"{' ' if number else '*'} {adapter.name}")
        print(f"    adapter {number}: {adapter.kind} on {adapter.backend}, through {adapter.library.name}")
        print(f"    memory: {in_units(adapter.memory) if adapter.memory < math.inf else 'unknown'}")
        print(f"    features: {', '.join(name for name, has in features.items() if has) or 'none'}")
        print(
            f"    limits: {in_units(profile.binding_bytes)} a binding, {profile.storage_buffers} storage "
            f"buffers, {profile.invocations} invocations, {in_units(profile.workgroup_bytes)} a workgroup"
        )
