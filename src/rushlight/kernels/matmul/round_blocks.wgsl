$ from "lanes.wgsl" import across
// One row as blocks of 32 signed bytes, in the order of the weights' codes. A block's scale carries the RMS
// norm too. The sums of its halves serve weights that have a minimum.
var<workgroup> squares: array<f32, {{ threads }}>;

fn add(a: f32, b: f32) -> f32 { return a + b; }

// Compared as integers, so that a NaN is the greatest and reaches the result through the scale.
fn peak_bits(x: vec4f) -> vec4u { return bitcast<vec4u>(x) & vec4u(opaque(0x7fffffffu)); }

fn run(row: i32, thread: i32) {
$ if eps
  let lane = thread;
  var square = 0.0;
  for (var i = lane; i < {{ k // 8 }}; i += {{ threads }}) {
    let x = load(0, row, i);
    square += dot(x[0], x[0]) + dot(x[1], x[1]);
  }
{{ across("square", "squares", "add", threads) }}
  let norm = float_rsqrt(square / {{ k }}.0 + {{ eps }});
$ else
  let norm = 1.0;
$ endif

  for (var block = thread; block < {{ k // 32 }}; block += {{ threads }}) {
    var peaks = vec4u();
$ for i in range(4)
    var x{{ i }} = load(0, row, block * 4 + {{ i }});
$ if eps
    let gain{{ i }} = load_gain(block * 4 + {{ i }});
    x{{ i }} = array(x{{ i }}[0] * gain{{ i }}[0], x{{ i }}[1] * gain{{ i }}[1]);
$ endif
$ if evens_first
    x{{ i }} = array(vec4f(x{{ i }}[0].xz, x{{ i }}[1].xz), vec4f(x{{ i }}[0].yw, x{{ i }}[1].yw));
$ endif
    peaks = max(peaks, max(peak_bits(x{{ i }}[0]), peak_bits(x{{ i }}[1])));
$ endfor
    // At least 2^-100, so that its reciprocal is finite.
    let peak = bitcast<f32>(max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 27u << 23u));
    let shrink = 1.0 / peak;
    var sums = vec2i();
$ for half in range(2)
    let codes{{ half }} = vec4u({% for quad in range(4) %}pack4x8snorm(x{{ 2 * half + quad // 2 }}[{{ quad % 2 }}] * shrink), {% endfor %});
    sums[{{ half }}] = 0{% for quad in range(4) %} + dot4I8Packed(codes{{ half }}[{{ quad }}], 0x01010101u){% endfor %};
    store(0, row, block * 3 + {{ half }}, bitcast<vec4i>(codes{{ half }}));
$ endfor
    store(0, row, block * 3 + 2, bitcast<vec4i>(vec4f(1.0, vec2f(sums), 0.0) * (peak * norm / 127.0)));
  }
}
