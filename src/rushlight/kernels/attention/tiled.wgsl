$ from "lanes.wgsl" import grid_place
$ from "attention/masks.wgsl" import masked with context
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"

// {{ tile_rows }} rows stream the keys {{ tile_keys }} at a time through an online softmax. A row is one query of one
// of the heads that share a key head. A thread owns four rows, held as a vec4, and 1/{{ lanes }} of their
// keys and of their channels.
$ if sliced
// These heads are too wide to stage whole, so queries and keys pass {{ 4 * depth }} channels at a time, and values
// {{ value_keys }} keys at a time.
$ endif
$ set teams = tile_rows // 4
$ set width = columns * lanes
$ set query_stride = 4 * teams + sliced
var<workgroup> staged_q: array<vec4f, {{ depth * query_stride }}>;
var<workgroup> staged: array<vec4f, {{ [tile_keys * (depth + 1), value_keys * (width + 1)] | max }}>;  // The keys, then the values.
var<workgroup> weights: array<vec4f, {{ tile_keys * (teams + 1) }}>;
var<workgroup> exchange: array<vec4f, {{ threads }}>;

$ macro stage(reader, first_key, count, first_quad, width)
$ for i in range(0, count * width, threads)
    if ({{ "true" if i + threads <= count * width else "thread < %d" % (count * width - i) }}) {
      let i = thread + {{ i }};
      let slot = slot_of(sequence, {{ first_key }} + i / {{ width }});
      staged[i / {{ width }} * {{ width + 1 }} + i % {{ width }}] = {{ reader }}(batch, slot, key_head, {{ first_quad }} + i % {{ width }});
    }
$ endfor
$ endmacro

$ macro stage_queries(first_quad)
  for (var d = lane; d < {{ depth }}; d += {{ lanes }}) {
    let block = transpose(mat4x4f({% for r in range(4) %}load_q(batch, row_of(sequence, query[{{ r }}]), head[{{ r }}], {{ first_quad }} + d), {% endfor %}));
$ for c in range(4)
    staged_q[d * {{ query_stride }} + {{ c * teams }} + team] = block[{{ c }}] * {{ scale }};
$ endfor
  }
$ endmacro

$ macro add_scores(first_quad)
{{ stage("load_k", "first", tile_keys, first_quad, depth) }}
    workgroupBarrier();
$ for d in range(depth)
    {
$ for c in range(4)
      let q{{ c }} = staged_q[{{ d * query_stride + c * teams }} + team];
$ endfor
$ for j in range(tile_keys // lanes)
      let k{{ j }} = staged[(lane + {{ j * lanes }}) * {{ depth + 1 }} + {{ d }}];
      score{{ j }} = fma(q3, k{{ j }}.wwww, fma(q2, k{{ j }}.zzzz, fma(q1, k{{ j }}.yyyy, fma(q0, k{{ j }}.xxxx, score{{ j }}))));
$ endfor
    }
$ endfor
$ endmacro

$ macro add_values(first_key)
    workgroupBarrier();
$ for key in range(value_keys)
    {
      let weight = weights[({{ first_key }} + {{ key }}) * {{ teams + 1 }} + team];
$ for c in range(columns)
      let v{{ c }} = staged[{{ key * (width + 1) + c * lanes }} + lane];
$ for r in range(4)
      sum{{ r }}_{{ c }} = fma(vec4f(weight[{{ r }}]), v{{ c }}, sum{{ r }}_{{ c }});
$ endfor
$ endfor
    }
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
  let own = {{ grid_place("thread", lanes) }};
  let lane = own.x;
  let team = own.y;
  let rows = first_row + team * 4 + vec4i(0, 1, 2, 3);
  let query = rows / {{ sharing }};
  let head = key_head * {{ sharing }} + rows % {{ sharing }};
  let starts = vec4i({% for r in range(4) %}start_of_keys(sequence, query[{{ r }}]), {% endfor %});
  let ends = vec4i({% for r in range(4) %}end_of_keys(sequence, query[{{ r }}]), {% endfor %});

$ if not sliced
{{ stage_queries(0) }}
$ endif
  var largest = vec4f(LOWEST);
  var total = vec4f();
$ for r in range(4)
$ for c in range(columns)
  var sum{{ r }}_{{ c }} = vec4f();
$ endfor
$ endfor

  let stop = end_of_keys(sequence, (first_row + {{ tile_rows - 1 }}) / {{ sharing }});
  for (var first = start_of_keys(sequence, first_row / {{ sharing }}); first < stop; first += {{ tile_keys }}) {
$ for j in range(tile_keys // lanes)
    let key{{ j }} = first + lane + {{ j * lanes }};
    let visible{{ j }} = (vec4i(key{{ j }}) >= starts) & (vec4i(key{{ j }}) < ends);
    var score{{ j }} = vec4f();
$ endfor
$ if sliced
    for (var slice = 0; slice < {{ quads }}; slice += {{ depth }}) {
{{ stage_queries("slice") }}
{{ add_scores("slice") }}
      workgroupBarrier();
    }
$ else
{{ add_scores(0) }}
$ endif
    var raised = largest;
$ for j in range(tile_keys // lanes)
    score{{ j }} = capped4(score{{ j }});
$ for r in range(4 if masks else 0)
    score{{ j }}[{{ r }}] = {{ masked("score%d[%d]" % (j, r), "batch, head[%d], query[%d], key%d" % (r, r, j)) }};
$ endfor
    raised = max(raised, select(raised, score{{ j }}, visible{{ j }}));
$ endfor
    exchange[lane * {{ teams }} + team] = raised;
    workgroupBarrier();

$ if not sliced
{{ stage("load_v", "first", tile_keys, 0, width) }}
$ endif
$ for other in range(lanes)
    raised = max(raised, exchange[{{ other * teams }} + team]);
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
$ if sliced
    for (var part = 0; part < {{ tile_keys }}; part += {{ value_keys }}) {
{{ stage("load_v", "first + part", value_keys, 0, width) }}
{{ add_values("part") }}
    }
$ else
{{ add_values(0) }}
$ endif
  }

  exchange[lane * {{ teams }} + team] = total;
  workgroupBarrier();
  total = vec4f(){% for other in range(lanes) %} + exchange[{{ other * teams }} + team]{% endfor %};
$ for r in range(4)
  if (query[{{ r }}] < sequence.length) {
    let factor = reciprocal(total[{{ r }}], largest[{{ r }}], head[{{ r }}]);
$ for c in range(columns)
    store(batch, sequence.first + query[{{ r }}], head[{{ r }}], lane + {{ c * lanes }}, sum{{ r }}_{{ c }} * factor);
$ endfor
  }
$ endfor
}
