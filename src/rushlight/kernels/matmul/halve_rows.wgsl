$ from "lanes.wgsl" import across
// Rows as f16, for tensor cores. Each is scaled by a power of two, so that none overflows or underflows;
// the product is multiplied by the factor stored beside it, which carries the RMS norm as well.
var<workgroup> measures: array<vec2f, {{ threads }}>;

// The largest magnitude, and the sum of squares.
fn combine(a: vec2f, b: vec2f) -> vec2f { return vec2f(max(a.x, b.x), a.y + b.y); }

fn gained(x: array<vec4f, 2>, i: i32) -> array<vec4f, 2> {
$ if eps
  let gain = load_gain(i);
  return array(x[0] * gain[0], x[1] * gain[1]);
$ else
  return x;
$ endif
}

fn run(row: i32, thread: i32) {
  let lane = thread;
  var measure = vec2f();
  for (var i = lane; i < {{ runs }}; i += {{ threads }}) {
    let x = load(0, row, i);
    let y = gained(x, i);
    let peaks = max(abs(y[0]), abs(y[1]));
    measure = combine(measure, vec2f(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), dot(x[0], x[0]) + dot(x[1], x[1])));
  }
{{ across("measure", "measures", "combine", threads) }}
  let exponent = clamp(bitcast<u32>(measure.x) >> 23u, 32u, 254u) - 13u;
  let shrink = bitcast<f32>((254u - exponent) << 23u);
  for (var i = lane; i < {{ runs }}; i += {{ threads }}) {
    let y = gained(load(0, row, i), i);
    let low = y[0] * shrink;
    let high = y[1] * shrink;
$ if not format
    let pairs = mat4x2f(low.xy, low.zw, high.xy, high.zw);
$ else
    // A quad's codes unpack as its first and third, then its second and fourth. K takes that order on both sides.
$ if format.evens_first
    let pairs = mat4x2f(low.x, high.x, low.z, high.z, low.y, high.y, low.w, high.w);
$ else
    let pairs = mat4x2f(low.xz, low.yw, high.xz, high.yw);
$ endif
$ endif
$ if size
    let matrix = row / {{ size }} * {{ k // size }} + i / {{ size // 8 }};
    let at = (matrix * {{ size }} + row % {{ size }}) * {{ size // 8 }} + i % {{ size // 8 }};
$ else
    let at = row * {{ runs }} + i;
$ endif
    {{ halves }}[at] = vec4u({% for j in range(4) %}pack2x16float(pairs[{{ j }}]), {% endfor %});
  }
  if (lane == 0) {
    store_factor(row, bitcast<f32>(exponent << 23u){{ " * float_rsqrt(measure.y / %d.0 + %s)" % (k, eps) if eps }});
  }
}
