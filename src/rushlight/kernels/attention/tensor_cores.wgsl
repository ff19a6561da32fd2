$ from "subgroup_matrices.wgsl" import aliases, load, save
$ from "attention/masks.wgsl" import masked with context
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"
$ include "attention/overflow.wgsl"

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

{#- Slots are looked up a tile earlier than their keys and values are fetched, so that neither waits. #}
$ macro look_up(declare, first)
$ for name, rounds, width in (("k", key_rounds, runs), ("v", value_rounds, value_runs))
$ for r in range(rounds)
  {{ declare }}slot_{{ name }}{{ r }} = slot_of(sequence, {{ first }} + (thread + {{ r * threads }}) / {{ width }});
$ endfor
$ endfor
$ endmacro

$ macro fetch(declare)
$ for name, rounds, width in (("k", key_rounds, runs), ("v", value_rounds, value_runs))
$ for r in range(rounds)
  {{ declare }}ahead_{{ name }}{{ r }} = load_{{ name }}(batch, slot_{{ name }}{{ r }}, key_head, (thread + {{ r * threads }}) % {{ width }});
$ endfor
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
  {{ save("scores[subgroup]", (c - start) * size // 4, score_stride, "sum%d" % c) }}
$ endfor
  workgroupBarrier();
$ endmacro

fn run(group: i32, thread: i32) {
  let key_head = group % {{ key_heads }};
  // The last queries see the most keys, so they start first.
  let tile = tile_at({{ tiles }} - 1 - group / {{ key_heads }});
  let sequence = tile.sequence;
  let first_row = tile.first_row;
  let batch = sequence.batch;
  if (first_row >= sequence.length * {{ sharing }}) { return; }
  let subgroup = thread / {{ lanes }};
  let row = thread % {{ size }};
  let part = thread % {{ lanes }} / {{ size }} * {{ share }};
  let query = (first_row + subgroup * {{ size }} + row) / {{ sharing }};
  let head = key_head * {{ sharing }} + (first_row + subgroup * {{ size }} + row) % {{ sharing }};
  let own_start = start_of_keys(sequence, query);
  let own_end = end_of_keys(sequence, query);
  let start = start_of_keys(sequence, first_row / {{ sharing }});

{{ look_up("var ", "start") }}
{{ fetch("var ") }}
{{ look_up("", "start + %d" % tile_keys) }}
  for (var i = thread; i < {{ tile_rows * runs }}; i += {{ threads }}) {
    let at = first_row + i / {{ runs }};
    let q = load_q(batch, row_of(sequence, at / {{ sharing }}), key_head * {{ sharing }} + at % {{ sharing }}, i % {{ runs }});
    let low = for_cache(q[0]);
    let high = for_cache(q[1]);
    put(i / {{ runs }}, i % {{ runs }}, vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw)));
  }
  if (thread == 0) { atomicStore(&rescale_at, -1); }
  workgroupBarrier();
$ for d in range(runs * 8 // size)
  let q{{ d }} = {{ load("Left", "staged[subgroup]", d * size // 8, stride) }};
$ endfor
$ for c in range(channels)
  var sum{{ c }} = Result();
$ endfor
  var origin = LOWEST;
  var total = 0.0;
  workgroupBarrier();

  let stop = end_of_keys(sequence, (first_row + {{ tile_rows - 1 }}) / {{ sharing }});
  for (var first = start; first < stop; first += {{ tile_keys }}) {
{{ stage("ahead_k", key_rounds, runs, 0) }}
{{ stage("ahead_v", value_rounds, value_runs, tile_keys) }}
    workgroupBarrier();
{{ fetch("  ") }}
{{ look_up("  ", "first + %d" % (2 * tile_keys)) }}
$ for j in range(tile_keys // size)
    var dot{{ j }} = Result();
$ for d in range(runs * 8 // size)
    dot{{ j }} = subgroupMatrixMultiplyAccumulate(q{{ d }}, {{ load("Right", "staged[%d]" % j, d * size // 8, stride, "col") }}, dot{{ j }});
$ endfor
    {{ save("scores[subgroup]", j * size // 4, score_stride, "dot%d" % j) }}
$ endfor
    workgroupBarrier();

$ for j in range(share)
    let product{{ j }} = capped4(scores[subgroup][row * {{ score_stride }} + part + {{ j }}] * {{ scale }});
    var score{{ j }} = {{ masked("product%d" % j, "batch, head, query, first / 4 + part + %d" % j) }};
$ endfor
    if ((first < own_start) | (first + {{ tile_keys }} > own_end)) {
$ for j in range(share)
      let keys{{ j }} = first + (part + {{ j }}) * 4 + vec4i(0, 1, 2, 3);
      score{{ j }} = select(vec4f(-infinity()), score{{ j }}, (keys{{ j }} >= vec4i(own_start)) & (keys{{ j }} < vec4i(own_end)));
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
      if (first > start) { atomicStore(&rescale_at, first); }
    }
    var added = vec4f();
$ for j in range(0, share, 2)
    let low{{ j }} = exp(score{{ j }} - origin);
    let high{{ j }} = exp(score{{ j + 1 }} - origin);
    added += low{{ j }} + high{{ j }};
    weights[subgroup][row * {{ weight_stride }} + (part + {{ j }}) / 2] = vec4u(
      pack2x16float(low{{ j }}.xy), pack2x16float(low{{ j }}.zw), pack2x16float(high{{ j }}.xy), pack2x16float(high{{ j }}.zw),
    );
$ endfor
    total = total * fade + added.x + added.y + added.z + added.w;

    if (workgroupUniformLoad(&rescale_at) == first) {
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
$ for j in range(share)
      scores[subgroup][row * {{ score_stride }} + part + {{ j }}] *= fade;
$ endfor
      workgroupBarrier();
$ for c in range(start, [start + tile_keys // size, channels] | min)
      sum{{ c }} = {{ load("Result", "scores[subgroup]", (c - start) * size // 4, score_stride) }};
$ endfor
      workgroupBarrier();
$ endfor
    }

$ for j in range(tile_keys // size)
    let weight{{ j }} = {{ load("Left", "weights[subgroup]", j * size // 8, weight_stride) }};
$ for c in range(channels)
    sum{{ c }} = subgroupMatrixMultiplyAccumulate(weight{{ j }}, {{ load("Right", "staged[%d]" % (tile_keys // size + j), c * size // 8, stride) }}, sum{{ c }});
$ endfor
$ endfor
    workgroupBarrier();
  }

{{ across_row("total", "%s + %s") }}
  let factor = reciprocal(total, origin, head);
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
$ for j in range(share)
  if (query < sequence.length) {
    store(batch, sequence.first + query, head, {{ start * size // 4 }} + part + {{ j }}, scores[subgroup][row * {{ score_stride }} + part + {{ j }}] * factor);
  }
$ endfor
  workgroupBarrier();
$ endfor
}
