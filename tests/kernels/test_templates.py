"""Rules for WGSL that no adapter on Linux would enforce."""

import re
from collections import defaultdict
from pathlib import Path

from rushlight import kernels


def test_no_array_is_constructed_through_an_alias():
    """For Direct3D, naga then defines the constructor once for each name of the type, which is an error."""
    families = defaultdict(str)
    for path in Path(kernels.__file__).parent.rglob("*.wgsl"):
        if path.stem != "subgroup_matrices":  # Only Dawn compiles those.
            families[path.parent.name] += path.read_text("utf-8")
    aliases = [
        (key, name) for key in families for name in re.findall(r"alias (\w+) = .*array<", families[key])
    ]
    assert aliases
    assert [(key, name) for key, name in aliases if re.search(rf"\b{name}\(", families[key])] == []
