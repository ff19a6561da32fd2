$ from "attention/masks.wgsl" import masked with context
$ include "attention/common.wgsl"

// One query against {{ threads }} keys, for {{ heads }} heads that share them. attention_merge joins the splits.
$ set teams = threads // value_quads
$ set each = (threads + teams - 1) // teams
$ set runs = (quads + 1) // 2
var<workgroup> staged_q: array<vec4f, {{ heads * runs * 2 }}>;
var<workgroup> weights: array<f32, {{ heads * threads }}>;
var<workgroup> maxima: array<f32, {{ heads * 8 }}>;
var<workgroup> sums: array<vec4f, {{ heads * teams * value_quads }}>;
var<workgroup> totals: array<f32, {{ heads * teams }}>;

fn largest(head: i32) -> f32 {
  var found = LOWEST;
$ for i in range(8)
  found = max(found, maxima[head * 8 + {{ i }}]);
$ endfor
  return found;
}

fn run(group: i32, thread: i32) {
  let first_head = group % {{ key_heads * sharing // heads }} * {{ heads }};
  let split = group / {{ key_heads * sharing // heads }} % {{ splits }};
  let batch = group / {{ key_heads * sharing // heads * splits }};
  let key_head = first_head / {{ sharing }};
  let key = split * {{ threads }} + thread;
  let team = thread / {{ value_quads }};
  let quad = thread % {{ value_quads }};

  // Every load is asked for before the first barrier.
$ for d in range(runs)
  let k{{ d }} = load_k(batch, key, key_head, {{ d }});
$ endfor
$ for i in range(each)
  let v{{ i }} = load_v(batch, split * {{ threads }} + team + {{ i * teams }}, key_head, quad);
$ endfor
  for (var i = thread; i < {{ heads * runs * 2 }}; i += {{ threads }}) {
    staged_q[i] = load_q(batch, 0, first_head + i / {{ runs * 2 }}, i % {{ runs * 2 }}) * {{ scale }};
  }
  workgroupBarrier();

  let visible = key < visible_keys(0);
$ for h in range(heads)
  var dot{{ h }} = vec4f();
$ for d in range(runs * 2)
  dot{{ h }} = fma(staged_q[{{ h * runs * 2 + d }}], k{{ d // 2 }}[{{ d % 2 }}], dot{{ h }});
$ endfor
  let product{{ h }} = dot{{ h }}.x + dot{{ h }}.y + dot{{ h }}.z + dot{{ h }}.w;
  let score{{ h }} = {{ masked("product%d" % h, "batch, first_head + %d, 0, key" % h) }};
  weights[{{ h * threads }} + thread] = select(LOWEST, score{{ h }}, visible);
$ endfor
  workgroupBarrier();

  for (var i = thread; i < {{ heads * 8 }}; i += {{ threads }}) {
    var found = LOWEST;
$ for j in range(0, threads, 8)
    found = max(found, weights[i / 8 * {{ threads }} + i % 8 + {{ j }}]);
$ endfor
    maxima[i] = found;
  }
  workgroupBarrier();

$ for h in range(heads)
  weights[{{ h * threads }} + thread] = select(0.0, float_exp(score{{ h }} - largest({{ h }})), visible);
$ endfor
  workgroupBarrier();

  if (team < {{ teams }}) {
$ for h in range(heads)
    {
      var sum = vec4f();
      var total = 0.0;
$ for i in range(each)
      if ({{ "true" if (i + 1) * teams <= threads else "team < %d" % (threads - i * teams) }}) {
        let weight = weights[{{ h * threads + i * teams }} + team];
        sum = fma(vec4f(weight), v{{ i }}, sum);
        total += weight;
      }
$ endfor
      sums[{{ h * teams * value_quads }} + thread] = sum;
      if (quad == 0) { totals[{{ h * teams }} + team] = total; }
    }
$ endfor
  }
  workgroupBarrier();

  for (var i = thread; i < {{ heads * value_quads }}; i += {{ threads }}) {
    let head = i / {{ value_quads }};
    var sum = vec4f();
    var total = 0.0;
$ for t in range(teams)
    sum += sums[(head * {{ teams }} + {{ t }}) * {{ value_quads }} + i % {{ value_quads }}];
    total += totals[head * {{ teams }} + {{ t }}];
$ endfor
    store_part(batch, first_head + head, split, i % {{ value_quads }}, sum);
    if (i % {{ value_quads }} == 0) {
      store_part(batch, first_head + head, split, {{ value_quads }}, vec4f(largest(head), total, 0.0, 0.0));
    }
  }
}
