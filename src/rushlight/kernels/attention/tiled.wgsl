$ from "attention/masks.wgsl" import masked with context
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"

// {{ tile_rows }} rows stream the keys {{ tile_keys }} at a time through an online softmax. A row is one query of one
// of the heads that share a key head. A thread owns four rows, held as a vec4, and 1/{{ lanes }} of their
// keys and of their channels.
$ set teams = tile_rows // 4
$ set stride = [quads, columns * lanes] | max + 1
var<workgroup> staged_q: array<vec4f, {{ quads * 4 * teams }}>;
var<workgroup> staged: array<vec4f, {{ tile_keys * stride }}>;  // The keys, then the values.
var<workgroup> weights: array<vec4f, {{ tile_keys * (teams + 1) }}>;
var<workgroup> exchange: array<vec4f, {{ threads }}>;

$ macro stage(reader, width)
$ for i in range(0, tile_keys * width, threads)
    if ({{ "true" if i + threads <= tile_keys * width else "thread < %d" % (tile_keys * width - i) }}) {
      let i = thread + {{ i }};
      staged[i / {{ width }} * {{ stride }} + i % {{ width }}] = {{ reader }}(batch, slot_of(sequence, first + i / {{ width }}), key_head, i % {{ width }});
    }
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
  let lane = thread % {{ lanes }};
  let team = thread / {{ lanes }};
  let rows = first_row + team * 4 + vec4i(0, 1, 2, 3);
  let query = rows / {{ sharing }};
  let head = key_head * {{ sharing }} + rows % {{ sharing }};
  let starts = vec4i({% for r in range(4) %}start_of_keys(sequence, query[{{ r }}]), {% endfor %});
  let ends = vec4i({% for r in range(4) %}end_of_keys(sequence, query[{{ r }}]), {% endfor %});

  for (var d = lane; d < {{ quads }}; d += {{ lanes }}) {
    let block = transpose(mat4x4f({% for r in range(4) %}load_q(batch, row_of(sequence, query[{{ r }}]), head[{{ r }}], d), {% endfor %}));
$ for c in range(4)
    staged_q[(d * 4 + {{ c }}) * {{ teams }} + team] = block[{{ c }}] * {{ scale }};
$ endfor
  }
  var largest = vec4f(LOWEST);
  var total = vec4f();
$ for r in range(4)
$ for c in range(columns)
  var sum{{ r }}_{{ c }} = vec4f();
$ endfor
$ endfor

  let stop = end_of_keys(sequence, (first_row + {{ tile_rows - 1 }}) / {{ sharing }});
  for (var first = start_of_keys(sequence, first_row / {{ sharing }}); first < stop; first += {{ tile_keys }}) {
{{ stage("load_k", quads) }}
    workgroupBarrier();

$ for j in range(tile_keys // lanes)
    let key{{ j }} = first + lane + {{ j * lanes }};
    let visible{{ j }} = (vec4i(key{{ j }}) >= starts) & (vec4i(key{{ j }}) < ends);
    var score{{ j }} = vec4f();
$ endfor
$ for d in range(quads)
    {
$ for c in range(4)
      let q{{ c }} = staged_q[{{ (d * 4 + c) * teams }} + team];
$ endfor
$ for j in range(tile_keys // lanes)
      let k{{ j }} = staged[(lane + {{ j * lanes }}) * {{ stride }} + {{ d }}];
      score{{ j }} = fma(q3, k{{ j }}.wwww, fma(q2, k{{ j }}.zzzz, fma(q1, k{{ j }}.yyyy, fma(q0, k{{ j }}.xxxx, score{{ j }}))));
$ endfor
    }
$ endfor
    var raised = largest;
$ for j in range(tile_keys // lanes)
    score{{ j }} = capped4(score{{ j }});
$ for r in range(4 if masks else 0)
    score{{ j }}[{{ r }}] = {{ masked("score%d[%d]" % (j, r), "batch, head[%d], query[%d], key%d" % (r, r, j)) }};
$ endfor
    raised = max(raised, select(raised, score{{ j }}, visible{{ j }}));
$ endfor
    exchange[thread] = raised;
    workgroupBarrier();

{{ stage("load_v", columns * lanes) }}
$ for other in range(lanes)
    raised = max(raised, exchange[team * {{ lanes }} + {{ other }}]);
$ endfor
    let fade = exp(largest - raised);
    largest = raised;
    total *= fade;
$ for j in range(tile_keys // lanes)
    let weight{{ j }} = select(vec4f(), exp(score{{ j }} - raised), visible{{ j }});
    weights[(lane + {{ j * lanes }}) * {{ teams + 1 }} + team] = weight{{ j }};
    total += weight{{ j }};
$ endfor
$ for r in range(4)
$ for c in range(columns)
    sum{{ r }}_{{ c }} *= fade[{{ r }}];
$ endfor
$ endfor
    workgroupBarrier();

$ for key in range(tile_keys)
    {
      let weight = weights[{{ key * (teams + 1) }} + team];
$ for c in range(columns)
      let v{{ c }} = staged[{{ key * stride + c * lanes }} + lane];
$ for r in range(4)
      sum{{ r }}_{{ c }} = fma(vec4f(weight[{{ r }}]), v{{ c }}, sum{{ r }}_{{ c }});
$ endfor
$ endfor
    }
$ endfor
    workgroupBarrier();
  }

  exchange[thread] = total;
  workgroupBarrier();
  total = vec4f(){% for other in range(lanes) %} + exchange[team * {{ lanes }} + {{ other }}]{% endfor %};
$ for r in range(4)
  if (query[{{ r }}] < sequence.length) {
    let factor = reciprocal(total[{{ r }}], largest[{{ r }}], head[{{ r }}]);
$ for c in range(columns)
    store(batch, sequence.first + query[{{ r }}], head[{{ r }}], lane + {{ c * lanes }}, sum{{ r }}_{{ c }} * factor);
$ endfor
  }
$ endfor
}
