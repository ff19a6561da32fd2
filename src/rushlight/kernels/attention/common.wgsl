// Running maxima start finite, so that a row whose keys are all masked never takes infinity from itself.
const LOWEST = -0x1.fffffep+127f;

fn visible_keys(query: i32) -> i32 {
$ if offset is none
  return {{ keys }};
$ else
  return min({{ keys }}, {{ offset }} + query + 1);
$ endif
}

// What turns a weighted sum into a mean. A query that sees no key gives zeros.
fn reciprocal(total: f32) -> f32 {
  return select(1.0 / total, 0.0, magnitude_bits(total) == 0u);
}
