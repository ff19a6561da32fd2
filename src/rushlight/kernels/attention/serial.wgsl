$ from "attention/masks.wgsl" import masked with context
$ include "attention/common.wgsl"

// Each thread takes one query of one head through an online softmax, with no barrier.
fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let head = job % {{ key_heads * sharing }};
  let query = job / {{ key_heads * sharing }} % {{ queries }};
  let batch = job / {{ key_heads * sharing * queries }};
$ for d in range(quads)
  let q{{ d }} = load_q(batch, query, head, {{ d }}) * {{ scale }};
$ endfor
$ for d in range(value_quads)
  var sum{{ d }} = vec4f();
$ endfor
  var largest = LOWEST;
  var total = 0.0;
  for (var key = 0; key < visible_keys(query); key++) {
    var score = 0.0;
$ for d in range(quads)
    score += dot(q{{ d }}, load_k(batch, key, head / {{ sharing }}, {{ d }}));
$ endfor
$ if masks
    score = {{ masked("score", "batch, head, query, key") }};
$ endif
    let raised = max(largest, score);
    let fade = exp(largest - raised);
    let weight = float_exp(score - raised);
    largest = raised;
    total = total * fade + weight;
$ for d in range(value_quads)
    sum{{ d }} = sum{{ d }} * fade + weight * load_v(batch, key, head / {{ sharing }}, {{ d }});
$ endfor
  }
$ for d in range(value_quads)
  store(batch, query, head, {{ d }}, sum{{ d }} * reciprocal(total));
$ endfor
}
