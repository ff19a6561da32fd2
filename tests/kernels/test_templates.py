"""Rules for WGSL that no adapter on Linux would enforce."""

import re
from pathlib import Path

from rushlight import kernels


def test_no_array_is_constructed_through_an_alias():
    """For Direct3D, naga then defines the constructor once for each name of the type, which is an error."""
    sources = {path: path.read_text("utf-8") for path in Path(kernels.__file__).parent.rglob("*.wgsl")}
    aliases = [
        (path, name) for path in sources for name in re.findall(r"alias (\w+) = .*array<", sources[path])
    ]
    assert aliases
    assert [(path.name, name) for path, name in aliases if re.search(rf"\b{name}\(", sources[path])] == []
