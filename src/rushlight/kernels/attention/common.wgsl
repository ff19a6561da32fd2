// Running maxima start finite, so that a row whose keys are all masked never takes infinity from itself.
const LOWEST = -0x1.fffffep+127f;

fn visible_keys(query: i32) -> i32 {
$ if offset is none
  return {{ keys }};
$ else
  return min({{ keys }}, {{ offset }} + query + 1);
$ endif
}

// What turns a weighted sum into a mean. A score of NaN or plus infinity has made the total NaN or infinite,
// whichever operand the driver's `max` prefers.
fn reciprocal(total: f32) -> f32 {
  return select(select(nan(), 1.0 / total, is_finite(total)), {{ "0.0" if safe_softmax else "nan()" }}, is_zero(total));
}
