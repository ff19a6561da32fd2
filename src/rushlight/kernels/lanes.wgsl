{#- Combines `name` over the lanes that share a row, through the workgroup array `cells`; all get the result.
    Each `shuffled` neighbours first combine theirs by subgroup shuffles, and need one cell between them.
    Without a second cell there is no barrier. #}
$ macro across(name, cells, combine, lanes, shuffled=1)
$ for level in range(shuffled.bit_length() - 1)
  {{ name }} = {{ combine }}({{ name }}, subgroupShuffleXor({{ name }}, {{ 2 ** level }}u));
$ endfor
$ set count = lanes // shuffled
$ if count > 1
  {
    let cell = thread / {{ shuffled }};
    let place = cell % {{ count }};
    let is_owner = thread % {{ shuffled }} == 0;
    if (is_owner) { {{ cells }}[cell] = {{ name }}; }
    workgroupBarrier();
{#- Each round combines four cells into the first of them, until every lane can read all that remain. #}
$ set left = namespace(cells=count)
$ for _ in range(count.bit_length()) if left.cells > 4
$ set kept = (left.cells + 3) // 4
    if (is_owner && place < {{ kept }}) {
$ for other in range(kept, left.cells, kept)
      if (place + {{ other }} < {{ left.cells }}) { {{ name }} = {{ combine }}({{ name }}, {{ cells }}[cell + {{ other }}]); }
$ endfor
      {{ cells }}[cell] = {{ name }};
    }
    workgroupBarrier();
$ set left.cells = kept
$ endfor
    {{ name }} = {{ cells }}[cell - place];
$ for other in range(1, left.cells)
    {{ name }} = {{ combine }}({{ name }}, {{ cells }}[cell - place + {{ other }}]);
$ endfor
  }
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

{#- A thread's column and row in a grid that is `width` wide and has an even count of rows. Threads fill two rows at
    a time: 0 and 1 take column 0, 2 and 3 take column 1, and so on. NVIDIA's GPUs then read a vec4 of workgroup
    memory in half the time, whether its index comes from the column or from the row. #}
$ macro grid_place(thread, width)
{{- "vec2i(vec2u(u32(%s) / 2 %% %d, u32(%s) / %d * 2 + u32(%s) %% 2))" % (thread, width, thread, 2 * width, thread) -}}
$ endmacro

{#- The elements of what a reader gave. #}
$ macro part(name, index, run)
{{- name }}{{ "[%d]" % index if run > 1 else "" -}}
$ endmacro
