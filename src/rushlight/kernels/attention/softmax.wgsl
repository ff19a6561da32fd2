// Running maxima start finite, so that a row whose keys are all masked never takes infinity from itself.
const LOWEST = -0x1.fffffep+127f;

fn capped(score: f32) -> f32 {
$ if softcap
  return {{ softcap }} * float_tanh(score / {{ softcap }});
$ else
  return score;
$ endif
}

fn capped4(scores: vec4f) -> vec4f { return vec4f({% for c in "xyzw" %}capped(scores.{{ c }}), {% endfor %}); }

$ if splits is not defined or merges
// What turns a weighted sum into a mean, when each weight is `exp(score - origin)`. A score of NaN or plus
// infinity has made the total or the origin so, whatever the driver's `max` prefers or its compiler cancels.
fn reciprocal(weights: f32, origin: f32, head: i32) -> f32 {
  let total = weights{{ " + exp(min(load_sink(head) - origin, 80.0))" if sinks }};
  return select(select(nan(), 1.0 / total, is_finite(total) & is_finite(origin)), {{ "0.0" if safe_softmax else "nan()" }}, is_zero(total));
}
$ endif
