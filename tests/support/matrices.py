"""8 x 8 subgroup matrices of f32 in plain WGSL, for adapters that have none.

Each of 32 lanes owns two neighbouring elements of a result, and loads the row and the columns that make them.
"""

import re

_DEFINITIONS = """
alias Left = mat2x4f;
struct Right { first: mat2x4f, second: mat2x4f }
alias Result = vec2f;
var<private> own_row: u32;
var<private> own_column: u32;

fn subgroupMatrixMultiplyAccumulate(a: Left, b: Right, sums: Result) -> Result {
  let low = vec2f(dot(a[0], b.first[0]), dot(a[0], b.second[0]));
  return sums + low + vec2f(dot(a[1], b.first[1]), dot(a[1], b.second[1]));
}
"""


def imitated(source):
    if "subgroup_matrix_left<f32, 8, 8>" not in source:
        return source
    source = re.sub(r".*subgroup_matrix.*", "", source)
    source = re.sub(r"subgroupMatrixLoad<(\w+), (\w+)_major>\(&(\S+), (\d+)u, (\d+)u\)", _load, source)
    source = re.sub(r"subgroupMatrixStore<row_major>\(&(\S+), (\d+)u, (\w+), (\d+)u\);", _store, source)
    placed = "unknown_zero = id.z; own_row = thread % 32 / 4; own_column = thread % 4 * 2;"
    return source.replace("unknown_zero = id.z;", placed) + _DEFINITIONS


def _element(array, offset, stride, line, place):
    """Offsets and strides count the array's vectors."""
    return f"{array}[{offset} + ({line}) * {stride} + ({place}) / 4][({place}) % 4]"


def _load(call):
    side, order, *matrix = call.groups()

    def along_k(other):
        cells = [(other, k) if (side == "Left") == (order == "row") else (k, other) for k in range(8)]
        return f"mat2x4f({', '.join(_element(*matrix, *cell) for cell in cells)})"

    return (
        along_k("own_row")
        if side == "Left"
        else f"Right({along_k('own_column')}, {along_k('own_column + 1')})"
    )


def _store(call):
    """Lanes take turns, since a write to one element of a vector may write all of it."""
    array, offset, matrix, stride = call.groups()
    cell = f"{array}[{offset} + own_row * {stride} + own_column / 4]"
    return (
        f"if (own_column % 4 == 0) {{ {cell} = vec4f({matrix}, 0, 0); }} workgroupBarrier();"
        f"if (own_column % 4 == 2) {{ {cell} = vec4f({cell}.xy, {matrix}); }}"
    )
