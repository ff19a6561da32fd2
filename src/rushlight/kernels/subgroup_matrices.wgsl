{#- Square subgroup matrices in arrays of vec4s, which hold 8 halves or 4 floats each. Where the device's own
    are lower or narrower, a square is an array of them.

    Offsets must be constants. Any other gets a bounds check that makes the stride variable too, and the
    loads four times slower on an H200. So each subgroup indexes an array of arrays to find its part. #}
$ set m, n = piece
$ set is_whole = m == n == size
$ set multiply_add = "subgroupMatrixMultiplyAccumulate" if is_whole else "multiply_pieces"

{#- The offsets of a square's pieces, as a list. #}
$ macro each_piece(side, offset, stride, order)
{%- set across = 4 if side == "Result" else 8 -%}
{%- for row in range(0, size, size if side == "Right" else m) -%}
{%- for column in range(0, size, size if side == "Left" else n) -%}
{%- set line, place = (row, column) if order == "row" else (column, row) -%}
{{ caller(offset + line * stride + place // across, row // m * (size // n) + column // n) }}
{%- endfor -%}
{%- endfor -%}
$ endmacro

$ macro load(side, array, offset, stride, order="row")
{%- if is_whole -%}
subgroupMatrixLoad<{{ side }}, {{ order }}_major>(&{{ array }}, {{ offset }}u, {{ stride }}u)
{%- else -%}
{{ side }}({% call(at, _) each_piece(side, offset, stride, order) %}subgroupMatrixLoad<{{ side }}Piece, {{ order }}_major>(&{{ array }}, {{ at }}u, {{ stride }}u), {% endcall %})
{%- endif -%}
$ endmacro

$ macro save(array, offset, stride, matrix)
{%- call(at, number) each_piece("Result", offset, stride, "row") -%}
subgroupMatrixStore<row_major>(&{{ array }}, {{ at }}u, {{ matrix }}{{ "[%d]" % number if not is_whole }}, {{ stride }}u);
{%- endcall -%}
$ endmacro

$ macro aliases()
$ set operand_type = "f32" if floats else "f16"
$ set suffix = "" if is_whole else "Piece"
alias Left{{ suffix }} = subgroup_matrix_left<{{ operand_type }}, {{ size }}, {{ m }}>;
alias Right{{ suffix }} = subgroup_matrix_right<{{ operand_type }}, {{ n }}, {{ size }}>;
alias Result{{ suffix }} = subgroup_matrix_result<f32, {{ n }}, {{ m }}>;
$ if not is_whole
alias Left = array<LeftPiece, {{ size // m }}>;
alias Right = array<RightPiece, {{ size // n }}>;
alias Result = array<ResultPiece, {{ size // m * (size // n) }}>;

fn multiply_pieces(a: Left, b: Right, sums: Result) -> Result {
  return Result(
$ for i in range(size // m)
$ for j in range(size // n)
    subgroupMatrixMultiplyAccumulate(a[{{ i }}], b[{{ j }}], sums[{{ i * (size // n) + j }}]),
$ endfor
$ endfor
  );
}
$ endif
$ endmacro
