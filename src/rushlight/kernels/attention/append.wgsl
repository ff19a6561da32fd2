// A thread for each four channels of each head of q, k and v: norm, rotate, and write to the caches.
$ if eps
var<workgroup> squares: array<f32, {{ threads }}>;
$ endif

fn load(batch: i32, token: i32, head: i32, quad: i32) -> vec4f {
  if (head < {{ heads }}) { return load_q(batch, token, head, quad); }
  if (head < {{ heads + key_heads }}) { return load_k(batch, token, head - {{ heads }}, quad); }
  return load_v(batch, token, head - {{ heads + key_heads }}, quad);
}

fn run(group: i32, thread: i32) {
  let quad = thread % {{ quads }};
  let unclamped = group * {{ threads // quads }} + thread / {{ quads }};
  let job = min(unclamped, {{ jobs }} - 1);
  let head = job % {{ heads + 2 * key_heads }};
  let token = job / {{ heads + 2 * key_heads }} % {{ tokens }};
  let batch = job / {{ (heads + 2 * key_heads) * tokens }};
  let given = load(batch, token, head, quad);
  let cosine = load_cos(token, quad);
  let sine = load_sin(token, quad);
  var x = given;
$ if not interleaved
  let other = (quad + {{ quads // 2 }}) % {{ quads }};
  var partner = load(batch, token, head, other) * select(1.0, -1.0, quad < other);
$ endif
$ if eps
  let which = i32(head >= {{ heads }});
  x *= load_gain(which, quad);
$ if not interleaved
  partner *= load_gain(which, other);
$ endif
  squares[thread] = dot(given, given);
  workgroupBarrier();
  let total = 0.0{% for i in range(quads) %} + squares[thread - quad + {{ i }}]{% endfor %};
  let scale = float_rsqrt(total / {{ quads * 4 }}.0 + {{ eps }});
$ else
  let scale = 1.0;
$ endif
$ if interleaved
  let partner = vec4f(-x.y, x.x, -x.w, x.z);
$ endif
  let rotated = (x * cosine + partner * sine) * scale;
  if (job != unclamped) { return; }
  if (head < {{ heads }}) {
    store_q(batch, token, head, quad, rotated);
  } else if (head < {{ heads + key_heads }}) {
    store_k(batch, token, head - {{ heads }}, quad, rotated);
  } else {
    store_v(batch, token, head - {{ heads + key_heads }}, quad, given);
  }
}
