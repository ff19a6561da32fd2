{#- Combines `name` over the lanes that share a row, through the workgroup array `cells`; all get the result.
    Without a second lane there is no barrier. #}
$ macro across(name, cells, combine, lanes)
$ if lanes > 1
  {{ cells }}[thread] = {{ name }};
  workgroupBarrier();
$ for level in range(lanes.bit_length() - 2, -1, -1)
  if (lane < {{ 2 ** level }}) { {{ cells }}[thread] = {{ combine }}({{ cells }}[thread], {{ cells }}[thread + {{ 2 ** level }}]); }
  workgroupBarrier();
$ endfor
  {{ name }} = {{ cells }}[thread - lane];
$ endif
$ endmacro

{#- The elements of what a reader gave. #}
$ macro part(name, index, run)
{{- name }}{{ "[%d]" % index if run > 1 else "" -}}
$ endmacro
