$ from "lanes.wgsl" import across
// One pass's share of x, times the norm's gain. Each lane's eight quads lie in eight planes, so that
// neighbouring lanes read neighbouring words.
var<workgroup> staged: array<vec4f, {{ tokens * 8 * (lanes + 1) }}>;

fn staged_quad(token: i32, quad: i32, lane: i32) -> vec4f {
  return staged[(token * 8 + quad) * {{ lanes + 1 }} + lane];
}

$ if rounding
$ include "matmul/rounded_row.wgsl"
var<workgroup> measures: array<vec3f, {{ threads }}>;

fn prepare_inputs(thread: i32) {
  let lane = thread;
  var measured = vec3f();
  for (var i = thread; i < {{ (k + 3) // 4 }}; i += {{ threads }}) { measured = join(measured, measure(i)); }
{{ across("measured", "measures", "join", threads) }}
  prepare(measured);
}

fn input_quad(token: i32, quad: i32) -> vec4f { return rounded(quad); }
$ else
fn prepare_inputs(thread: i32) {}

fn input_quad(token: i32, quad: i32) -> vec4f { return load_a(0, token, quad); }
$ endif

// Gives the sum of the squares of what this thread staged.
fn stage_inputs(first_token: i32, token: i32, part: i32, thread: i32) -> f32 {
  var squares = vec4f();
$ for first in range(0, 8 * lanes, threads)
  if (thread + {{ first }} < {{ 8 * lanes }}) {
    let i = u32(thread) + {{ first }};
    let quad = part * {{ 8 * lanes }} + i32(i);
    var x = input_quad(first_token + token, quad);
$ if eps
    squares = fma(x, x, squares);
    x *= load_gain(quad);
$ endif
    // The lanes take turns at runs of {{ run }}, as they do at the weights.
    let turn = i / {{ run // 4 }};
    staged[(u32(token) * 8 + turn / {{ lanes }} * {{ run // 4 }} + i % {{ run // 4 }}) * {{ lanes + 1 }} + turn % {{ lanes }}] = x;
  }
$ endfor
  return squares.x + squares.y + squares.z + squares.w;
}
