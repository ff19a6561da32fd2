// Maths that is right on every driver. WGSL lets a compiler assume that floats are finite, and leaves
// many built-ins undefined at the edges, so special values are made and tested through their bits.

// A function, since a constant expression may not be infinite or NaN.
fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

fn infinity() -> f32 {
  return from_bits(0x7f800000u);
}

fn nan() -> f32 {
  return from_bits(0x7fc00000u);
}

fn magnitude_bits(x: f32) -> u32 {
  return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
  return magnitude_bits(x) > 0x7f800000u;
}

fn is_inf(x: f32) -> bool {
  return magnitude_bits(x) == 0x7f800000u;
}

fn is_finite(x: f32) -> bool {
  return magnitude_bits(x) < 0x7f800000u;
}

fn copy_sign(magnitude: f32, sign_of: f32) -> f32 {
  return bitcast<f32>(magnitude_bits(magnitude) | (bitcast<u32>(sign_of) & 0x80000000u));
}

fn float_eq(a: f32, b: f32) -> bool {
  return a == b && !is_nan(a) && !is_nan(b);
}

fn float_max(a: f32, b: f32) -> f32 {
  return select(select(max(a, b), b, is_nan(b)), a, is_nan(a));
}

fn float_min(a: f32, b: f32) -> f32 {
  return select(select(min(a, b), b, is_nan(b)), a, is_nan(a));
}

fn float_exp(x: f32) -> f32 {
  return select(exp(x), x, is_nan(x));
}

fn float_log(x: f32) -> f32 {
  if (magnitude_bits(x) == 0u) { return -infinity(); }
  if (x < 0.0) { return nan(); }
  return select(x, log(x), is_finite(x));
}

fn float_sqrt(x: f32) -> f32 {
  if (x < 0.0) { return nan(); }
  return select(x, sqrt(x), is_finite(x) && x != 0.0);
}

fn float_rsqrt(x: f32) -> f32 {
  if (magnitude_bits(x) == 0u) { return copy_sign(infinity(), x); }
  if (x < 0.0 || is_nan(x)) { return nan(); }
  return select(inverseSqrt(x), 0.0, is_inf(x));
}

fn sigmoid(x: f32) -> f32 {
  let small = exp(-abs(x));
  return select(select(small, 1.0, x >= 0.0) / (1.0 + small), x, is_nan(x));
}

fn float_tanh(x: f32) -> f32 {
  let s = x * x;
  let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
  let small = exp(-2.0 * abs(x));
  return select(copy_sign((1.0 - small) / (1.0 + small), x), series, abs(x) < 0.25 || is_nan(x));
}

// Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
fn erf(x: f32) -> f32 {
  let s = x * x;
  let series = 1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0 + s * (1.0 / 216.0 - s / 1320.0))));
  let a = min(abs(x), 10.0);
  let t = 1.0 / (1.0 + 0.3275911 * a);
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return select(copy_sign(1.0 - tail * exp(-a * a), x), 1.1283791671 * x * series, a < 0.5 || is_nan(x));
}

fn float_pow(base: f32, power: f32) -> f32 {
  if (magnitude_bits(power) == 0u || float_eq(base, 1.0)) { return 1.0; }
  if (is_nan(base) || is_nan(power)) { return nan(); }
  let whole = floor(power) == power;
  if (base < 0.0 && !whole && is_finite(base)) { return nan(); }
  var size = pow(abs(base), power);
  if (base == 0.0 || is_inf(base) || is_inf(power)) {
    size = select(select(0.0, infinity(), (abs(base) > 1.0) == (power > 0.0)), 1.0, abs(base) == 1.0);
  }
  let odd = whole && abs(power) < 16777216.0 && (i32(power) & 1) == 1;
  return select(size, copy_sign(size, base), odd);
}

// Long division by shifted copies of b. Each subtraction is exact, unlike a - b * trunc(a / b).
fn float_fmod(a: f32, b: f32) -> f32 {
  if (!is_finite(a) || is_nan(b) || b == 0.0) { return nan(); }
  var left = abs(a);
  let divisor = magnitude_bits(b);
  for (var shift = i32(magnitude_bits(a) >> 23u) - i32(divisor >> 23u); shift >= 0; shift--) {
    let shifted = bitcast<f32>(divisor + (u32(shift) << 23u));
    if (left >= shifted) { left -= shifted; }
  }
  return copy_sign(left, a);
}

fn float_remainder(a: f32, b: f32) -> f32 {
  let left = float_fmod(a, b);
  return select(left, left + b, left != 0.0 && (left < 0.0) != (b < 0.0));
}

fn float_floor_divide(a: f32, b: f32) -> f32 {
  if (b == 0.0) { return a / b; }
  let left = float_fmod(a, b);
  return round((a - left) / b) - f32(left != 0.0 && (left < 0.0) != (b < 0.0));
}

// Rounds to nearest even in integers: pack2x16float may truncate, and mishandles what overflows.
fn half_bits(x: f32) -> u32 {
  let bits = magnitude_bits(x);
  var half = (bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
  if (bits < 0x38800000u) { half = u32(round(abs(x) * 16777216.0)); }
  if (bits >= 0x477ff000u) { half = select(0x7c00u, 0x7e00u, bits > 0x7f800000u); }
  return half | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn pack_halves(x: vec4f) -> vec2u {
  return vec2u(half_bits(x.x) | (half_bits(x.y) << 16u), half_bits(x.z) | (half_bits(x.w) << 16u));
}

fn round_to_f16(x: f32) -> f32 {
  if (magnitude_bits(x) >= 0x477ff000u) { return select(copy_sign(infinity(), x), x, is_nan(x)); }
  return unpack2x16float(half_bits(x)).x;
}

fn round_to_bf16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, is_nan(x));
}

fn fit_cache(x: f32) -> f32 {
  if (magnitude_bits(x) >= 0x477ff000u && is_finite(x)) { raise_cache(); }
  return x;
}

// `%` is wrong for negative operands on some drivers, so every remainder is built from division.
fn floor_divide(a: i32, b: i32) -> i32 {
  let quotient = a / b;
  return quotient - i32(quotient * b != a && (a < 0) != (b < 0));
}

fn divisor(b: i32) -> i32 {
  if (b == 0) { raise_division(); }
  return b;
}

fn int_pow(base: i32, power: i32) -> i32 {
  if (power < 0) { return select(0, select(1, base, (power & 1) == 1), abs(base) == 1); }
  var result = 1;
  var square = base;
  for (var left = power; left > 0; left /= 2) {
    if ((left & 1) == 1) { result *= square; }
    square *= square;
  }
  return result;
}

// int64 lives in an i32, so a result that leaves that range fails the call. `estimate` is the same
// result in f32: a wrapped one differs from it by 2^31 or more.
fn exact(result: i32, estimate: f32) -> i32 {
  if (!is_finite(estimate) || abs(f32(result) - estimate) > 1e9) { raise_overflow(); }
  return result;
}

fn float_to_int64(x: f32) -> i32 {
  if (!is_finite(x) || x >= 2147483648.0 || x < -2147483648.0) { raise_overflow(); }
  return i32(x);
}

fn checked_index(position: i32, size: i32) -> i32 {
  if (position < 0 || position >= size) {
    raise_index();
    return 0;
  }
  return position;
}

fn silu4(x: vec4f) -> vec4f {
  return x * vec4f(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w));
}
