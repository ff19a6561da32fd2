{#- Subgroup matrices in workgroup memory, which holds vec4s: 8 halves or 4 floats each.
    Offsets must be constants. Any other gets a bounds check that makes the stride variable too, and the
    loads four times slower on an H200. So each subgroup indexes an array of arrays to find its part. #}
$ macro load(side, array, offset, stride, order="row")
subgroupMatrixLoad<{{ side }}, {{ order }}_major>(&{{ array }}, {{ offset }}u, {{ stride }}u)
{%- endmacro %}

$ macro save(array, offset, stride, matrix)
subgroupMatrixStore<row_major>(&{{ array }}, {{ offset }}u, {{ matrix }}, {{ stride }}u);
{%- endmacro %}

$ macro aliases(size)
alias Left = subgroup_matrix_left<f16, {{ size }}, {{ size }}>;
alias Right = subgroup_matrix_right<f16, {{ size }}, {{ size }}>;
alias Result = subgroup_matrix_result<f32, {{ size }}, {{ size }}>;
$ endmacro
