// Rounding a row to the int8 codes that span it and 0. `low` and `high` are codes less the zero point.
struct Codes { scale: f32, inverse: f32, low: f32, high: f32 }

fn widest(a: vec2f, b: vec2f) -> vec2f { return vec2f(float_min(a.x, b.x), float_max(a.y, b.y)); }

fn fit_codes(range: vec2f, least_scale: f32) -> Codes {
  let scale = float_max((range.y - range.x) / 255.0, least_scale);
  let zero = clamp(-128.0 - round(range.x / scale), -128.0, 127.0);
  return Codes(scale, 1.0 / scale, -128.0 - zero, 127.0 - zero);
}

fn through(codes: Codes, x: vec4f) -> vec4f {
  return clamp(round(x * codes.inverse), vec4f(codes.low), vec4f(codes.high)) * codes.scale;
}
