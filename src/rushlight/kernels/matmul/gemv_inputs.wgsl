$ from "lanes.wgsl" import across
$ if rounding
$ include "matmul/rounded_row.wgsl"
var<workgroup> measures: array<vec3f, {{ threads // shuffled }}>;

fn prepare_inputs(thread: i32) {
  var measured = vec3f();
$ for first in range(0, (k + 3) // 4, threads)
  measured = join(measured, measure(thread + {{ first }}));
$ endfor
{{ across("measured", "measures", "join", threads, shuffled) }}
  prepare(measured);
}

fn input_quad(token: i32, quad: i32) -> vec4f { return rounded(quad); }
$ else
fn prepare_inputs(thread: i32) {}

fn input_quad(token: i32, quad: i32) -> vec4f { return load_a(0, token, quad); }
$ endif

// Stages one pass's share of x, times the norm's gain, and gives the sum of the squares that this thread met.
// All the loads come first, so that none waits for another.
$ set runs = 4 * staged_blocks
fn stage_inputs(first_token: i32, token: i32, part: i32, thread: i32) -> f32 {
$ for first in range(0, runs, threads)
  let quad{{ first }} = 2 * (part * {{ runs }} + min(thread + {{ first }}, {{ runs - 1 }}));
  let x{{ first }} = mat2x4f(input_quad(first_token + token, quad{{ first }}), input_quad(first_token + token, quad{{ first }} + 1));
$ if eps
  let gain{{ first }} = mat2x4f(load_gain(quad{{ first }}), load_gain(quad{{ first }} + 1));
$ endif
$ endfor
  var squares = vec4f();
$ for first in range(0, runs, threads)
  if ({{ "true" if first + threads <= runs else "thread < %d" % (runs - first) }}) {
    var low = x{{ first }}[0];
    var high = x{{ first }}[1];
$ if eps
    squares = fma(low, low, fma(high, high, squares));
    low *= gain{{ first }}[0];
    high *= gain{{ first }}[1];
$ endif
    stage_eight(token, u32(thread) + {{ first }}, {{ "vec4f(low.xz, high.xz), vec4f(low.yw, high.yw)" if format and format.evens_first else "low, high" }});
  }
$ endfor
  return squares.x + squares.y + squares.z + squares.w;
}
