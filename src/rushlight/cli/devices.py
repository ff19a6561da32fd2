"""`rushlight devices`."""

from __future__ import annotations

from rushlight.cli.text import in_units


def devices() -> None:
    """List the adapters and their limits. A star marks the default."""
    from rushlight.runtime.adapters import choose_adapter, list_adapters
    from rushlight.runtime.native.libraries import has_dawn

    default = choose_adapter(None, None)
    for library in ["wgpu", "dawn"] if has_dawn() else ["wgpu"]:
        for adapter in list_adapters(library):
            is_default = (library, adapter.name, adapter.backend) == (
                default.library.name,
                default.name,
                default.backend,
            )
            profile = adapter.profile("native", {})
            features = {"f16": profile.f16, "subgroups": profile.subgroups, "matrices": profile.matrix_lanes}
            print(f"{'*' if is_default else ' '} {adapter.name}")
            print(f"    {adapter.kind} on {adapter.backend}, through {library}")
            print(f"    features: {', '.join(name for name, has in features.items() if has) or 'none'}")
            print(
                f"    limits: {in_units(profile.binding_bytes)} a binding, {profile.storage_buffers} storage "
                f"buffers, {profile.invocations} invocations, {in_units(profile.workgroup_bytes)} a workgroup"
            )
