$ include "rows/rounding.wgsl"

// A product's one row, normed and rounded as it is read. The kernel first adds up `measure` over the
// row, which gives its least and greatest elements and its sum of squares, and calls `prepare`.
var<private> row_codes: Codes;
var<private> row_norm: f32;

fn gained(i: i32) -> vec4f { return load_row(i){{ " * load_row_gain(i)" if rounding.norm_eps }}; }

fn join(a: vec3f, b: vec3f) -> vec3f { return vec3f(widest(a.xy, b.xy), a.z + b.z); }

fn measure(i: i32) -> vec3f {
  let x = gained(i);
  return vec3f(widest(widest(x.xx, x.yy), widest(x.zz, x.ww)), dot(load_row(i), load_row(i)));
}

fn prepare(measured: vec3f) {
$ if rounding.norm_eps
  row_norm = float_rsqrt(measured.z / f32({{ k }}) + {{ rounding.norm_eps }});
$ else
  row_norm = 1.0;
$ endif
  row_codes = fit_codes(measured.xy * row_norm, {{ rounding.least_scale }});
}

fn rounded(i: i32) -> vec4f { return through(row_codes, gained(i) * row_norm); }
