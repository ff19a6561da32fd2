$ from "attention/masks.wgsl" import masked with context
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"

// Each thread takes one query of one head through an online softmax, with no barrier.
fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let head = job % {{ key_heads * sharing }};
  let sequence = token_at(job / {{ key_heads * sharing }});
  let batch = sequence.batch;
$ for d in range(quads)
  let q{{ d }} = load_q(batch, sequence.first, head, {{ d }}) * {{ scale }};
$ endfor
$ for d in range(value_quads)
  var sum{{ d }} = vec4f();
$ endfor
  var largest = LOWEST;
  var total = 0.0;
  let stop = end_of_keys(sequence, 0);
  for (var first = start_of_keys(sequence, 0); first < stop; first += {{ unroll }}) {
$ for u in range(unroll)
    if (first + {{ u }} < stop) {
      let key = first + {{ u }};
      let slot = slot_of(sequence, key);
      var product = 0.0;
$ for d in range(quads)
      product += dot(q{{ d }}, load_k(batch, slot, head / {{ sharing }}, {{ d }}));
$ endfor
      let score = {{ masked("capped(product)", "batch, head, sequence.first, key") }};
      let raised = max(largest, score);
      let fade = exp(largest - raised);
      let weight = float_exp(score - raised);
      largest = raised;
      total = total * fade + weight;
$ for d in range(value_quads)
      sum{{ d }} = sum{{ d }} * fade + weight * load_v(batch, slot, head / {{ sharing }}, {{ d }});
$ endfor
    }
$ endfor
  }
  let factor = reciprocal(total, largest, head);
$ for d in range(value_quads)
  store(batch, sequence.first, head, {{ d }}, sum{{ d }} * factor);
$ endfor
}
