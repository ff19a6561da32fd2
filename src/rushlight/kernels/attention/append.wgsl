$ include "attention/prepare.wgsl"
$ set query_heads = key_heads * sharing
$ set heads = query_heads + 2 * key_heads
$ if paged and halves
$ include "attention/overflow.wgsl"
$ endif

// A thread for each four channels of each head of q, k and v.
fn run(group: i32, thread: i32) {
  let quad = thread % {{ quads }};
  let unclamped = group * {{ threads // quads }} + thread / {{ quads }};
  let job = min(unclamped, {{ jobs }} - 1);
  let head = job % {{ heads }};
  let token = job / {{ heads }} % {{ tokens }};
  let batch = job / {{ heads * tokens }};
  let x = prepared(batch, token, head, quad, thread);
  if (job != unclamped) { return; }
  let row = {{ "load_slot(token)" if paged else "token" }};
  let cached = {{ "for_cache(x)" if paged and halves else "x" }};
  if (head < {{ query_heads }}) {
    store_q(batch, token, head, quad, x);
  } else if (head < {{ query_heads + key_heads }}) {
    store_k(batch, row, head - {{ query_heads }}, quad, cached);
  } else {
    store_v(batch, row, head - {{ query_heads + key_heads }}, quad, cached);
  }
}
