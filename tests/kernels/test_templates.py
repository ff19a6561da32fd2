"""Rules for WGSL that no adapter on Linux would enforce."""

import re
from collections import defaultdict
from pathlib import Path

from rushlight import ir, kernels
from rushlight.api.model import Model
from rushlight.plan.profile import BASELINE
from tests.support.graphs import graph_of, randn, weight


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


def test_a_product_in_several_passes_has_only_loops_that_fxc_takes():
    """Direct3D's FXC refuses barriers in a loop if an inner loop's length depends on the thread."""
    graph = graph_of(
        lambda x: ir.linear(ir.norm(x, ir.constant(randn(8192)), 1e-5), weight("int4", 64, 8192)), (3, 8192)
    )
    [shader] = Model({"forward": graph}).compile(BASELINE)[0].shaders
    passes = re.search(r"for \(var part = 0; part < (\d+);(.*?)\n  }\n", shader.source, re.DOTALL)
    loops = re.findall(r"(?:for|while) \(.*", passes[2])
    assert int(passes[1]) > 1 and loops
    assert all(re.match(r"for \(var (\w+) = 0; \1 < \d+;", loop) for loop in loops)
