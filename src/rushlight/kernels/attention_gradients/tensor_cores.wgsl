$ from "subgroup_matrices.wgsl" import aliases, load, multiply_add, save with context
$ include "attention_gradients/terms.wgsl"

// {{ tile.rows }} rows stream their columns {{ tile.columns }} at a time, on tensor cores. Each subgroup owns {{ size }} rows. It
// multiplies them by the columns, turns the products into terms in workgroup memory, and sums with those.
{{ aliases() }}
$ set widths = {"head": runs[0], "flow": runs[1]}
$ set multiplied = ["head", "flow"] if result in ("q", "k") else ["head"]
$ set streamed = ["head"] if result == "log_totals" else ["head", "flow"]
$ set summed = "flow" if result == "v" else "head"
$ set channels = 0 if result == "log_totals" else widths[summed] * 8 // size
$ set product_stride = tile.columns // 4 + 1
$ set term_stride = tile.columns // 8 + 1
$ set share = tile.columns // 4 // (lanes // size)
$ for name in streamed
var<workgroup> column_{{ name }}s: array<vec4u, {{ tile.columns * (widths[name] + 1) }}>;
$ endfor
// Products are f32. These arrays also bring the rows in, and take the sums out.
$ for name in multiplied
var<workgroup> {{ name }}_products: array<array<vec4u, {{ size * product_stride }}>, {{ threads // lanes }}>;
$ endfor
$ if channels
var<workgroup> terms: array<array<vec4u, {{ size * term_stride }}>, {{ threads // lanes }}>;
$ endif

$ macro fetch(declare, first)
$ for name in streamed
$ for i in range(0, tile.columns * widths[name], threads)
  {{ declare }}ahead_{{ name }}{{ i }} = load_column_{{ name }}(batch, {{ first }} + (thread + {{ i }}) / {{ widths[name] }}, head, (thread + {{ i }}) % {{ widths[name] }});
$ endfor
$ endfor
$ endmacro

fn run(group: i32, thread: i32) {
  let head = group % {{ heads }};
  let batch = group % {{ planes }} / {{ heads }};
  // Under a causal mask the last queries and the first keys have the most terms, so they start first.
  let first_row = ({% if by_query %}{{ tiles }} - 1 - {% endif %}group / {{ planes }}) * {{ tile.rows }};
  let subgroup = thread / {{ lanes }};
  let row = first_row + subgroup * {{ size }} + thread % {{ size }};
  let part = thread % {{ lanes }} / {{ size }} * {{ share }};
  let cell = thread % {{ size }} * {{ product_stride }} + part;
  let start = first_column(first_row);
{{ fetch("var ", "start") }}
$ for name in multiplied
$ for first in range(0, widths[name], tile.columns // 4)
$ set count = [tile.columns // 4, widths[name] - first] | min
  for (var i = thread % {{ lanes }}; i < {{ size * count }}; i += {{ lanes }}) {
    let halves = load_row_{{ name }}(batch, first_row + subgroup * {{ size }} + i / {{ count }}, head, {{ first }} + i % {{ count }});
    head_products[subgroup][i / {{ count }} * {{ product_stride }} + i % {{ count }}] = halves;
  }
  workgroupBarrier();
$ for d in range(count * 8 // size)
  let own_{{ name }}{{ first * 8 // size + d }} = {{ load("Left", "head_products[subgroup]", d * size // 8, product_stride) }};
$ endfor
  workgroupBarrier();
$ endfor
$ endfor
$ for c in range(channels)
  var sum{{ c }} = Result();
$ else
  var total = vec2f(LOWEST, 0.0);
$ endfor

  for (var first = start; goes_on(first_row + {{ tile.rows - 1 }}, first); first += {{ tile.columns }}) {
$ for name in streamed
$ for i in range(0, tile.columns * widths[name], threads)
    if (thread + {{ i }} < {{ tile.columns * widths[name] }}) {
      column_{{ name }}s[thread + {{ i }} + (thread + {{ i }}) / {{ widths[name] }}] = ahead_{{ name }}{{ i }};
    }
$ endfor
$ endfor
    workgroupBarrier();
{{ fetch("  ", "first + %d" % tile.columns) }}
$ for name in multiplied
$ set line = widths[name] + 1
$ for j in range(tile.columns // size)
    var {{ name }}{{ j }} = Result();
$ for d in range(widths[name] * 8 // size)
    {{ name }}{{ j }} = {{ multiply_add }}(own_{{ name }}{{ d }}, {{ load("Right", "column_%ss" % name, j * size * line + d * size // 8, line, "col") }}, {{ name }}{{ j }});
$ endfor
    {{ save("%s_products[subgroup]" % name, j * size // 4, product_stride, "%s%d" % (name, j)) }}
$ endfor
$ endfor
    workgroupBarrier();

$ for j in range(share)
    let heads{{ j }} = bitcast<vec4f>(head_products[subgroup][cell + {{ j }}]);
    let flows{{ j }} = {{ "bitcast<vec4f>(flow_products[subgroup][cell + %d])" % j if "flow" in multiplied else "vec4f()" }};
    let taken{{ j }} = vec4f({% for c in range(4) %}term(batch, head, row, first + (part + {{ j }}) * 4 + {{ c }}, heads{{ j }}[{{ c }}], flows{{ j }}[{{ c }}]), {% endfor %});
$ if not channels
    let largest{{ j }} = max(max(max(taken{{ j }}.x, taken{{ j }}.y), max(taken{{ j }}.z, taken{{ j }}.w)), LOWEST);
    total = joined(total, vec2f(largest{{ j }}, {% for c in "xyzw" %}{{ " + " if not loop.first }}float_exp(taken{{ j }}.{{ c }} - largest{{ j }}){% endfor %}));
$ elif j % 2
    terms[subgroup][thread % {{ size }} * {{ term_stride }} + (part + {{ j }}) / 2] = vec4u(
      pack2x16float(taken{{ j - 1 }}.xy), pack2x16float(taken{{ j - 1 }}.zw), pack2x16float(taken{{ j }}.xy), pack2x16float(taken{{ j }}.zw),
    );
$ endif
$ endfor
$ if channels
    workgroupBarrier();
$ set line = widths[summed] + 1
$ for j in range(tile.columns // size)
    let terms{{ j }} = {{ load("Left", "terms[subgroup]", j * size // 8, term_stride) }};
$ for c in range(channels)
    sum{{ c }} = {{ multiply_add }}(terms{{ j }}, {{ load("Right", "column_%ss" % summed, j * size * line + c * size // 8, line) }}, sum{{ c }});
$ endfor
$ endfor
    workgroupBarrier();
$ endif
  }

$ for start in range(0, channels, tile.columns // size)
$ for c in range(start, [start + tile.columns // size, channels] | min)
  {{ save("head_products[subgroup]", (c - start) * size // 4, product_stride, "sum%d" % c) }}
$ endfor
  workgroupBarrier();
$ for j in range(share)
  store(batch, row, head, {{ start * size // 4 + j }} + part, bitcast<vec4f>(head_products[subgroup][cell + {{ j }}]));
$ endfor
  workgroupBarrier();
$ else
$ for level in range((lanes // size).bit_length() - 1)
  total = joined(total, subgroupShuffleXor(total, {{ size * 2 ** level }}u));
$ endfor
  if (part == 0) { store(batch, head, row, log_of(total)); }
$ endfor
}
