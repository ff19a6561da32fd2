$ from "subgroup_matrices.wgsl" import aliases, load, multiply_add, save with context
$ from "attention/masks.wgsl" import masked with context
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"
$ include "attention/overflow.wgsl"

// {{ tile_rows }} rows stream the keys {{ tile_keys }} at a time, on tensor cores. A row is one query of one of the
// heads that share a key head, and each subgroup owns {{ bands }} matrices of rows.
//
// Two phases take turns. One multiplies the last tile's weights by its values, and the queries by the next
// tile's keys. The other turns those scores into weights, and stages what the first will need.
//
// A matrix's rows can be rescaled only through memory. So a row keeps the origin of its exponents until
// a score exceeds it by SLACK, which leaves its weights well within f16 and makes rescaling rare.
{{ aliases() }}
const SLACK = 8.0;
{#- Where nothing is added to the scores, they are kept as powers of two, which saves a product for each. #}
$ set in_bits = not masks and not softcap
$ set power = "exp2" if in_bits else "exp"
$ set own_rows = bands * size
$ set stride = [runs, value_runs] | max + 1
$ set score_stride = tile_keys // 4 + 1
$ set weight_stride = tile_keys // 8 + 1
$ set share = tile_keys // 4 // (lanes // own_rows)
$ set widths = {"k": runs, "v": value_runs}
$ set channels = value_runs * 8 // size
var<workgroup> staged: array<array<vec4u, {{ size * stride }}>, {{ 2 * tile_keys // size }}>;  // Keys, then values.
var<workgroup> scores: array<array<vec4u, {{ own_rows * score_stride }}>, {{ threads // lanes }}>;  // f32, and at first the queries.
var<workgroup> weights: array<array<vec4u, {{ own_rows * weight_stride }}>, {{ threads // lanes }}>;
var<workgroup> rescale_at: atomic<i32>;

fn put(row: i32, run: i32, halves: vec4u) {
  staged[row / {{ size }}][row % {{ size }} * {{ stride }} + run] = halves;
}

fn as_halves(low: vec4f, high: vec4f) -> vec4u {
  return vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

{#- Slots are looked up a tile earlier than their keys and values are fetched, so that neither waits. #}
$ macro look_up(name, declare, first)
$ for i in range(0, tile_keys * widths[name], threads)
  {{ declare }}slot_{{ name }}{{ i }} = slot_of(sequence, {{ first }} + (thread + {{ i }}) / {{ widths[name] }});
$ endfor
$ endmacro

$ macro fetch(name, declare)
$ for i in range(0, tile_keys * widths[name], threads)
  {{ declare }}ahead_{{ name }}{{ i }} = load_{{ name }}(batch, slot_{{ name }}{{ i }}, key_head, (thread + {{ i }}) % {{ widths[name] }});
$ endfor
$ endmacro

{#- Stages a tile, fetches the one after it, and looks up the one at `first`. #}
$ macro advance(name, first)
$ set count = tile_keys * widths[name]
$ for i in range(0, count, threads)
  if ({{ "true" if i + threads <= count else "thread < %d" % (count - i) }}) {
    put({{ tile_keys if name == "v" else 0 }} + (thread + {{ i }}) / {{ widths[name] }}, (thread + {{ i }}) % {{ widths[name] }}, ahead_{{ name }}{{ i }});
  }
$ endfor
{{ fetch(name, "") }}
{{ look_up(name, "", first) }}
$ endmacro

{#- Combines a number over the lanes that share a row. #}
$ macro across_row(name, combine)
$ for level in range((lanes // own_rows).bit_length() - 1)
    {{ name }} = {{ combine % (name, "subgroupShuffleXor(%s, %du)" % (name, own_rows * 2 ** level)) }};
$ endfor
$ endmacro

{#- Puts the sums from matrix `start` on into `scores`, as many as fit. #}
$ macro spill(start)
$ for b in range(bands)
$ for c in range(start, [start + tile_keys // size, channels] | min)
  {{ save("scores[subgroup]", b * size * score_stride + (c - start) * size // 4, score_stride, "sum%d_%d" % (b, c)) }}
$ endfor
$ endfor
  workgroupBarrier();
$ endmacro

$ macro add_values()
$ for j in range(tile_keys // size)
$ for b in range(bands)
    let weight{{ b }}_{{ j }} = {{ load("Left", "weights[subgroup]", b * size * weight_stride + j * size // 8, weight_stride) }};
$ endfor
$ for c in range(channels)
    let v{{ j }}_{{ c }} = {{ load("Right", "staged[%d]" % (tile_keys // size + j), c * size // 8, stride) }};
$ for b in range(bands)
    sum{{ b }}_{{ c }} = {{ multiply_add }}(weight{{ b }}_{{ j }}, v{{ j }}_{{ c }}, sum{{ b }}_{{ c }});
$ endfor
$ endfor
$ endfor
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
  let row = thread % {{ own_rows }};
  let part = thread % {{ lanes }} / {{ own_rows }} * {{ share }};
  let cell = row * {{ score_stride }} + part;
  let query = (first_row + subgroup * {{ own_rows }} + row) / {{ sharing }};
  let head = key_head * {{ sharing }} + (first_row + subgroup * {{ own_rows }} + row) % {{ sharing }};
  let own_start = start_of_keys(sequence, query);
  let own_end = end_of_keys(sequence, query);
  let start = start_of_keys(sequence, first_row / {{ sharing }});

$ for name in "kv"
{{ look_up(name, "var ", "start") }}
{{ fetch(name, "var ") }}
{{ look_up(name, "", "start + %d" % tile_keys) }}
$ endfor
  if (thread == 0) { atomicStore(&rescale_at, -1); }
$ for first in range(0, runs, tile_keys // 4)
$ set count = [tile_keys // 4, runs - first] | min
$ for i in range(0, own_rows * count, lanes)
  if (thread % {{ lanes }} + {{ i }} < {{ own_rows * count }}) {
    let i = thread % {{ lanes }} + {{ i }};
    let at = first_row + subgroup * {{ own_rows }} + i / {{ count }};
    let q = load_q(batch, row_of(sequence, at / {{ sharing }}), key_head * {{ sharing }} + at % {{ sharing }}, {{ first }} + i % {{ count }});
    scores[subgroup][i / {{ count }} * {{ score_stride }} + i % {{ count }}] = as_halves(for_cache(q[0]), for_cache(q[1]));
  }
$ endfor
  workgroupBarrier();
$ for b in range(bands)
$ for d in range(count * 8 // size)
  let q{{ b }}_{{ first * 8 // size + d }} = {{ load("Left", "scores[subgroup]", b * size * score_stride + d * size // 8, score_stride) }};
$ endfor
$ endfor
$ if loop.last
{{ advance("k", "start + %d" % (2 * tile_keys)) }}
$ endif
  workgroupBarrier();
$ endfor
$ for b in range(bands)
$ for c in range(channels)
  var sum{{ b }}_{{ c }} = Result();
$ endfor
$ endfor
  var origin = LOWEST;
  var total = 0.0;

  let stop = end_of_keys(sequence, (first_row + {{ tile_rows - 1 }}) / {{ sharing }});
  var first = start;
  var fade = 1.0;
  var must_rescale = false;
  // The inner loop is left whenever a row must be rescaled, which keeps that code out of its way.
  while (first < stop) {
    loop {
$ for j in range(tile_keys // size)
      {
$ for d in range(runs * 8 // size)
        let k{{ d }} = {{ load("Right", "staged[%d]" % j, d * size // 8, stride, "col") }};
$ for b in range(bands)
        let dot{{ b }}_{{ d }} = {{ multiply_add }}(q{{ b }}_{{ d }}, k{{ d }}, {{ "dot%d_%d" % (b, d - 1) if d else "Result()" }});
$ endfor
$ endfor
$ for b in range(bands)
        {{ save("scores[subgroup]", b * size * score_stride + j * size // 4, score_stride, "dot%d_%d" % (b, runs * 8 // size - 1)) }}
$ endfor
      }
$ endfor
      workgroupBarrier();

{{ advance("k", "first + %d" % (3 * tile_keys)) }}
{{ advance("v", "first + %d" % (2 * tile_keys)) }}
$ for j in range(share)
      let product{{ j }} = capped4(bitcast<vec4f>(scores[subgroup][cell + {{ j }}]) * ({{ scale }}{{ " * 1.442695" if in_bits }}));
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
      fade = 1.0;
      if (peak > origin + SLACK) {
        fade = {{ power }}(origin - peak);
        origin = peak;
        if (first > start) { atomicStore(&rescale_at, first); }
      }
      var added = vec4f();
$ for j in range(0, share, 2)
      let low{{ j }} = {{ power }}(score{{ j }} - origin);
      let high{{ j }} = {{ power }}(score{{ j + 1 }} - origin);
      added += low{{ j }} + high{{ j }};
      weights[subgroup][row * {{ weight_stride }} + (part + {{ j }}) / 2] = as_halves(low{{ j }}, high{{ j }});
$ endfor
      total = total * fade + added.x + added.y + added.z + added.w;

      must_rescale = workgroupUniformLoad(&rescale_at) == first;
      first += {{ tile_keys }};
      if (must_rescale || first >= stop) { break; }
{{ add_values() }}
    }
    if (must_rescale) {
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
$ for j in range(share)
      scores[subgroup][cell + {{ j }}] = bitcast<vec4u>(bitcast<vec4f>(scores[subgroup][cell + {{ j }}]) * fade);
$ endfor
      workgroupBarrier();
$ for b in range(bands)
$ for c in range(start, [start + tile_keys // size, channels] | min)
      sum{{ b }}_{{ c }} = {{ load("Result", "scores[subgroup]", b * size * score_stride + (c - start) * size // 4, score_stride) }};
$ endfor
$ endfor
      workgroupBarrier();
$ endfor
    }
{{ add_values() }}
  }

{{ across_row("total", "%s + %s") }}
  let factor = reciprocal(total, origin{{ " * 0.6931472" if in_bits }}, head);
$ for start in range(0, channels, tile_keys // size)
{{ spill(start) }}
  if (query < sequence.length) {
$ for j in range(share)
    store(batch, sequence.first + query, head, {{ start * size // 4 }} + part + {{ j }}, bitcast<vec4f>(scores[subgroup][cell + {{ j }}]) * factor);
$ endfor
  }
  workgroupBarrier();
$ endfor
}
