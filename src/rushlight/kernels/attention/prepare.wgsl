// Between a layer's projections and its attention. Heads are counted through q, then k, then v.
$ set query_heads = key_heads * sharing
$ if eps
var<workgroup> squares: array<f32, {{ threads }}>;
$ endif

// A head's quad, and the one that it is rotated with.
fn projected(batch: i32, token: i32, head: i32, quad: i32, other: i32) -> mat2x4f {
$ for name, first, stop in (("q", 0, query_heads), ("k", query_heads, query_heads + key_heads))
  if (head < {{ stop }}) {
    return mat2x4f(load_new_{{ name }}(batch, token, head - {{ first }}, quad), load_new_{{ name }}(batch, token, head - {{ first }}, other));
  }
$ endfor
  return mat2x4f(load_new_v(batch, token, head - {{ query_heads + key_heads }}, quad), vec4f());
}

fn gain(head: i32, quad: i32) -> vec4f { return {{ "load_gain(i32(head >= %d), quad)" % query_heads if eps else "vec4f(1.0)" }}; }

// A quad of a head, as attention takes it: values are never rotated. With norms, all of a workgroup's threads call it
// together, and a head's quads go to neighbours.
fn prepared(batch: i32, token: i32, head: i32, quad: i32, thread: i32) -> vec4f {
$ if rotated_quads
  // Every load is asked for before any is used, so that none waits for another.
  let angle = min(quad, {{ rotated_quads - 1 }});
  let table = mat2x4f(load_cos(token, angle), load_sin(token, angle));
$ endif
  let other = {{ "(angle + %d) %% %d" % (rotated_quads // 2, rotated_quads) if rotated_quads and not interleaved else "quad" }};
  let gains = mat2x4f(gain(head, quad), gain(head, other));
  let pair = projected(batch, token, head, quad, other);
  var given = pair[0];
  var x = given * gains[0];
$ if rotated_quads
  let partner = {{ "vec4f(-x.y, x.x, -x.w, x.z)" if interleaved else "pair[1] * gains[1] * select(1.0, -1.0, quad < other)" }};
  x = select(x, x * table[0] + partner * table[1], quad < {{ rotated_quads }});
$ endif
$ if eps
  squares[thread] = dot(given, given);
  workgroupBarrier();
  let total = 0.0{% for i in range(quads) %} + squares[thread - quad + {{ i }}]{% endfor %};
  let factor = float_rsqrt(total / {{ quads * 4 }}.0 + {{ eps }});
  x *= factor;
$ if norms_values
  given *= factor;
$ endif
$ endif
  return select(given, x, head < {{ query_heads + key_heads }});
}
