{#- Subgroup matrices in workgroup memory, which holds vec4s: 8 halves or 4 floats each. #}
$ macro load(side, array, offset, stride, order="row")
subgroupMatrixLoad<{{ side }}, {{ order }}_major>(&{{ array }}, u32({{ offset }}), {{ stride }}u)
{%- endmacro %}

$ macro save(array, offset, stride, matrix)
subgroupMatrixStore<row_major>(&{{ array }}, u32({{ offset }}), {{ matrix }}, {{ stride }}u);
{%- endmacro %}

$ macro aliases(size)
alias Left = subgroup_matrix_left<f16, {{ size }}, {{ size }}>;
alias Right = subgroup_matrix_right<f16, {{ size }}, {{ size }}>;
alias Result = subgroup_matrix_result<f32, {{ size }}, {{ size }}>;
$ endmacro
