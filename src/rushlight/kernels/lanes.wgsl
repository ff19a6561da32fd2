{#- Combines `name` over the lanes that share a row, through the workgroup array `cells`; all get the result.
    Without a second lane there is no barrier. #}
$ macro across(name, cells, combine, lanes)
$ if lanes > 1
  {{ cells }}[thread] = {{ name }};
  workgroupBarrier();
$ for level in range((lanes - 1).bit_length() - 1, -1, -1)
  if (lane < {{ [2 ** level, lanes - 2 ** level] | min }}) { {{ cells }}[thread] = {{ combine }}({{ cells }}[thread], {{ cells }}[thread + {{ 2 ** level }}]); }
  workgroupBarrier();
$ endfor
  {{ name }} = {{ cells }}[thread - lane];
$ endif
$ endmacro

{#- Adds the first `count` of the array `name` over each `lanes` neighbouring lanes, both powers of two. Partners
    swap half of their sums at each level, so all of them together cost about one shuffle each. With `spread` the
    lesser of `count` and `lanes`, element `i` then holds the total of element `i * spread + lane % spread`. #}
$ macro shuffle_sums(name, count, lanes)
$ for level in range(lanes.bit_length() - 1)
$ for i in range(count // 2 ** (level + 1))
  {
    let pair = vec2f({{ name }}[{{ 2 * i }}], {{ name }}[{{ 2 * i + 1 }}]);
    let own_first = select(pair, pair.yx, (lane & {{ 2 ** level }}) != 0);
    {{ name }}[{{ i }}] = own_first.x + subgroupShuffleXor(own_first.y, {{ 2 ** level }}u);
  }
$ else
  {{ name }}[0] += subgroupShuffleXor({{ name }}[0], {{ 2 ** level }}u);
$ endfor
$ endfor
$ endmacro

{#- The elements of what a reader gave. #}
$ macro part(name, index, run)
{{- name }}{{ "[%d]" % index if run > 1 else "" -}}
$ endmacro
