// Between a layer's projections and its attention. Heads are counted through q, then k, then v.
$ set query_heads = key_heads * sharing
$ if eps
var<workgroup> squares: array<f32, {{ threads }}>;
$ endif

fn projected(batch: i32, token: i32, head: i32, quad: i32) -> vec4f {
  if (head < {{ query_heads }}) { return load_new_q(batch, token, head, quad); }
  if (head < {{ query_heads + key_heads }}) { return load_new_k(batch, token, head - {{ query_heads }}, quad); }
  return load_new_v(batch, token, head - {{ query_heads + key_heads }}, quad);
}

fn gain(head: i32, quad: i32) -> vec4f { return {{ "load_gain(i32(head >= %d), quad)" % query_heads if eps else "vec4f(1.0)" }}; }

// A quad of a head, as attention takes it: values are never rotated. All of a workgroup's threads call it together,
// and a head's quads go to neighbours.
fn prepared(batch: i32, token: i32, head: i32, quad: i32, thread: i32) -> vec4f {
  var given = projected(batch, token, head, quad);
  var x = given * gain(head, quad);
$ if rotated_quads
  if (quad < {{ rotated_quads }}) {
$ if interleaved
    let partner = vec4f(-x.y, x.x, -x.w, x.z);
$ else
    let other = (quad + {{ rotated_quads // 2 }}) % {{ rotated_quads }};
    let partner = projected(batch, token, head, other) * gain(head, other) * select(1.0, -1.0, quad < other);
$ endif
    x = x * load_cos(token, quad) + partner * load_sin(token, quad);
  }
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
