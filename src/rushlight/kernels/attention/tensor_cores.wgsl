$ from "subgroup_matrices.wgsl" import aliases, load, save
$ from "attention/masks.wgsl" import masked with context
$ include "attention/common.wgsl"

// {{ tile_rows }} rows stream the keys {{ tile_keys }} at a time, on tensor cores. A row is one query of one of the
// heads that share a key head, and each subgroup owns {{ size }} rows.
//
// A matrix's rows can be rescaled only through memory. So a row keeps the origin of its exponents until
// a score exceeds it by SLACK, which leaves its weights well within f16 and makes rescaling rare.
{{ aliases(size) }}
const SLACK = 8.0;
$ set stride = [runs, value_runs] | max + 1
$ set score_stride = tile_keys // 4 + 1
$ set weight_stride = tile_keys // 8 + 1
$ set share = tile_keys // 4 // (lanes // size)
$ set key_rounds = (tile_keys * runs + threads - 1) // threads
$ set value_rounds = (tile_keys * value_runs + threads - 1) // threads
$ set channels = value_runs * 8 // size
var<workgroup> staged: array<array<vec4u, {{ size * stride }}>, {{ [2 * tile_keys, tile_rows] | max // size }}>;  // The queries; then keys and values.
var<workgroup> scores: array<array<vec4f, {{ size * score_stride }}>, {{ tile_rows // size }}>;
var<workgroup> weights: array<array<vec4u, {{ size * weight_stride }}>, {{ tile_rows // size }}>;
var<workgroup> rescale_at: atomic<i32>;

fn put(row: i32, run: i32, halves: vec4u) {
  staged[row / {{ size }}][row % {{ size }} * {{ stride }} + run] = halves;
}

$ macro fetch(declare, first)
$ for r in range(key_rounds)
  {{ declare }}ahead_k{{ r }} = load_k(batch, {{ first }} + (thread + {{ r * threads }}) / {{ runs }}, key_head, (thread + {{ r * threads }}) % {{ runs }});
$ endfor
$ for r in range(value_rounds)
  {{ declare }}ahead_v{{ r }} = load_v(batch, {{ first }} + (thread + {{ r * threads }}) / {{ value_runs }}, key_head, (thread + {{ r * threads }}) % {{ value_runs }});
$ endfor
$ endmacro

$ macro stage(name, rounds, width, first_row)
$ for r in range(rounds)
    if ({{ "true" if (r + 1) * threads <= tile_keys * width else "thread < %d" % (tile_keys * width - r * threads) }}) {
      put({{ first_row }} + (thread + {{ r * threads }}) / {{ width }}, (thread + {{ r * threads }}) % {{ width }}, {{ name }}{{ r }});
    }
$ endfor
$ endmacro

{#- Combines a number over the lanes that share a row. #}
$ macro across_row(name, combine)
$ for level in range((lanes // size).bit_length() - 1)
    {{ name }} = {{ combine % (name, "subgroupShuffleXor(%s, %du)" % (name, size * 2 ** level)) }};
$ endfor
$ endmacro

{#- Puts the sums from matrix `start` on into `scores`, as many as fit. #}
$ macro spill(start)
$ for c in range(start, [start + tile_keys // size, channels] | min)
  {{ save("scores[team]", (c - start) * size // 4, score_stride, "sum%d" % c) }}
$ endfor
  workgroupBarrier();
$ endmacro

fn run(group: i32, thread: i32) {
  let key_head = group % {{ key_heads }};
  // The last queries see the most keys, so they start first.
  let first_row = ({{ tiles }} - 1 - group / {{ key_heads }} % {{ tiles }}) * {{ tile_rows }};
  let batch = group / {{ key_heads * tiles }};
  let team = thread / {{ lanes }};
  let row = thread % {{ size }};
  let part = thread % {{ lanes }} / {{ size }} * {{ share }};
  let query = (first_row + team * {{ size }} + row) / {{ sharing }};
  let head = key_head * {{ sharing }} + (first_row + team * {{ size }} + row) % {{ sharing }};
  let visible = visible_keys(query);

{{ fetch("var ", 0) }}
  for (var i = thread; i < {{ tile_rows * runs }}; i += {{ threads }}) {
    let at = first_row + i / {{ runs }};
    let q = load_q(batch, at / {{ sharing }}, key_head * {{ sharing }} + at % {{ sharing }}, i % {{ runs }});
    put(i / {{ runs }}, i % {{ runs }}, vec4u(
$ for j in range(0, 8, 2)
      pack2x16float(vec2f(fit_cache(q[{{ j // 4 }}][{{ j % 4 }}]), fit_cache(q[{{ j // 4 }}][{{ j % 4 + 1 }}]))),
$ endfor
    ));
  }
  if (thread == 0) { atomicStore(&rescale_at, -1); }
  workgroupBarrier();
$ for d in range(runs * 8 // size)
  let q{{ d }} = {{ load("Left", "staged[team]", d * size // 8, stride) }};
$ endfor
$ for c in range(channels)
  var sum{{ c }} = Result();
$ endfor
  var origin = LOWEST;
  var total = 0.0;
  workgroupBarrier();

  let stop = visible_keys((first_row + {{ tile_rows - 1 }}) / {{ sharing }});
  for (var first = 0; first < stop; first += {{ tile_keys }}) {
{{ stage("ahead_k", key_rounds, runs, 0) }}
{{ stage("ahead_v", value_rounds, value_runs, tile_keys) }}
    workgroupBarrier();
{{ fetch("  ", "first + %d" % tile_keys) }}
$ for j in range(tile_keys // size)
    var dot{{ j }} = Result();
$ for d in range(runs * 8 // size)
    dot{{ j }} = subgroupMatrixMultiplyAccumulate(q{{ d }}, {{ load("Right", "staged[%d]" % j, d * size // 8, stride, "col") }}, dot{{ j }});
$ endfor
    {{ save("scores[team]", j * size // 4, score_stride, "dot%d" % j) }}
$ endfor
    workgroupBarrier();

$ for j in range(share)
    let product{{ j }} = scores[team][row * {{ score_stride }} + part + {{ j }}] * {{ scale }};
    var score{{ j }} = {{ masked("product%d" % j, "batch, head, query, first / 4 + part + %d" % j) }};
$ endfor
    if (first + {{ tile_keys }} > visible) {
$ for j in range(share)
      score{{ j }} = select(vec4f(-infinity()), score{{ j }}, first + (part + {{ j }}) * 4 + vec4i(0, 1, 2, 3) < vec4i(visible));
$ endfor
    }
    var peaks = score0;
$ for j in range(1, share)
    peaks = max(peaks, score{{ j }});
$ endfor
    var peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
{{ across_row("peak", "max(%s, %s)") }}
    var fade = 1.0;
    if (peak > origin + SLACK) {
      fade = exp(origin - peak);
      origin = peak;
      if (first > 0) { atomicStore(&rescale_at, first); }
    }
    var added = vec4f();
$ for j in range(0, share, 2)
    let low{{ j }} = exp(score{{ j }} - origin);
    let high{{ j }} = exp(score{{ j + 1 }} - origin);
    added += low{{ j }} + high{{ j }};
    weights[team][row * {{ weight_stride }} + (part + {{ j }}) / 2] = vec4u(
      pack2x16float(low{{ j }}.xy), pack2x16float(low{{ j }}.zw), pack2x16float(high{{ j }}.xy), pack2x16float(high{{ j }}.zw),
    );
$ endfor
    total = total * fade + added.x + added.y + added.z + added.w;

    if (workgroupUniformLoad(&rescale_at) == first) {
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
$ for j in range(share)
      scores[team][row * {{ score_stride }} + part + {{ j }}] *= fade;
$ endfor
      workgroupBarrier();
$ for c in range(start, [start + tile_keys // size, channels] | min)
      sum{{ c }} = {{ load("Result", "scores[team]", (c - start) * size // 4, score_stride) }};
$ endfor
      workgroupBarrier();
$ endfor
    }

$ for j in range(tile_keys // size)
    let weight{{ j }} = {{ load("Left", "weights[team]", j * size // 8, weight_stride) }};
$ for c in range(channels)
    sum{{ c }} = subgroupMatrixMultiplyAccumulate(weight{{ j }}, {{ load("Right", "staged[%d]" % (tile_keys // size + j), c * size // 8, stride) }}, sum{{ c }});
$ endfor
$ endfor
    workgroupBarrier();
  }

{{ across_row("total", "%s + %s") }}
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
$ for j in range(share)
  store(batch, query, head, {{ start * size // 4 }} + part + {{ j }}, scores[team][row * {{ score_stride }} + part + {{ j }}] * reciprocal(total));
$ endfor
  workgroupBarrier();
$ endfor
}
