// Maths that is right on every driver. WGSL lets a compiler assume that floats are finite, and leaves
// many built-ins undefined at the edges, so special values are made and tested through their bits.
//
// These are inlined many times over, so they keep to straight lines. A loop would count towards the 65,535
// rounds after which Debian 12's lavapipe stops, and SwiftShader's compile time explodes with branches,
// of which each `&&` and `||` is one.

// The same bits, but no compiler can tell. Under fast math, as on Metal, one that can see an infinity, a NaN
// or a test for them may drop the code around it.
fn opaque(bits: u32) -> u32 {
  return bits + unknown_zero;
}

fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(opaque(bits));
}

fn infinity() -> f32 {
  return from_bits(0x7f800000u);
}

fn nan() -> f32 {
  return from_bits(0x7fc00000u);
}

fn magnitude_bits(x: f32) -> u32 {
  return bitcast<u32>(x) & opaque(0x7fffffffu);
}

fn is_zero(x: f32) -> bool {
  return magnitude_bits(x) == 0u;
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

// The nearest finite number, with NaN as the greatest.
fn to_finite(x: f32) -> f32 {
  let sign = select(bitcast<u32>(x) & 0x80000000u, 0u, is_nan(x));
  return bitcast<f32>(min(magnitude_bits(x), 0x7f7fffffu) | sign);
}

fn copy_sign(magnitude: f32, sign_of: f32) -> f32 {
  return bitcast<f32>(magnitude_bits(magnitude) | (bitcast<u32>(sign_of) & 0x80000000u));
}

fn float_eq(a: f32, b: f32) -> bool {
  return (a == b) & !is_nan(a) & !is_nan(b);
}

fn float_lt(a: f32, b: f32) -> bool {
  return (a < b) & !is_nan(a) & !is_nan(b);
}

fn float_le(a: f32, b: f32) -> bool {
  return (a <= b) & !is_nan(a) & !is_nan(b);
}

// A GPU multiplies by the reciprocal, so 21 / 7 could fall just short of 3 and then be floored to 2.
fn float_div(a: f32, b: f32) -> f32 {
  let quotient = a / b;
  let whole = round(quotient);
  let snapped = select(quotient, whole, (whole * b == a) & is_finite(a) & is_finite(b));
  // A compiler may fold 0 / x to 0, and x / x to 1.
  let alike = magnitude_bits(a) == magnitude_bits(b);
  return select(snapped, nan(), is_nan(b) | (alike & (is_zero(b) | is_inf(b))));
}

// The same number, of which a compiler knows nothing.
fn opaque_float(x: f32) -> f32 {
  return from_bits(bitcast<u32>(x));
}

// An integer that orders as PyTorch sorts floats: zeros are equal, and NaN is the greatest.
fn sort_key(x: f32) -> i32 {
  let size = i32(magnitude_bits(x));
  return select(select(size, -size, bitcast<i32>(x) < 0), 0x7fffffff, is_nan(x));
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

fn float_expm1(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0)));
  let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
  return select(exp(x) - 1.0, series, (abs(x) < 0.5) | is_nan(x));
}

// log(1 + x) for x from -0.3 to 0.42, by the series of 2 atanh(x / (2 + x)).
fn log_series(x: f32) -> f32 {
  let t = x / (2.0 + x);
  let s = t * t;
  return t * (2.0 + s * (2.0 / 3.0 + s * (0.4 + s * (2.0 / 7.0 + s * (2.0 / 9.0)))));
}

// `octave` for each doubling, and `scale` times the natural logarithm of the rest. WGSL's own logarithms
// promise only an absolute error near 1, and need not be exact at powers of two.
fn scaled_log(x: f32, octave: f32, scale: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let subnormal = bits < 0x800000u;
  let normal = bitcast<i32>(select(x, f32(bits), subnormal));
  let doublings = (normal - 0x3f3504f3) >> 23u;
  let rest = bitcast<f32>(normal - (doublings << 23u));
  let usual = f32(doublings - select(0, 149, subnormal)) * octave + log_series(rest - 1.0) * scale;
  let special = select(select(nan(), x, bits == 0x7f800000u), -infinity(), is_zero(x));
  return select(usual, special, (bits == 0u) | (bits >= 0x7f800000u));
}

fn float_log(x: f32) -> f32 {
  return scaled_log(x, 0.6931471806, 1.0);
}

fn float_log2(x: f32) -> f32 {
  return scaled_log(x, 1.0, 1.4426950409);
}

fn float_log1p(x: f32) -> f32 {
  return select(float_log(1.0 + x), log_series(x), abs(x) < 0.29);
}

// The binary fraction 1 / (2 pi), 32 bits at a time, after a word of zeros.
fn turn_word(word: u32) -> u32 {
  let early = vec4u(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
  let late = vec4u(0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau);
  return select(early, late, word >= 4u)[word & 3u];
}

fn turn_bits(start: u32) -> u32 {
  let shift = start & 31u;
  return (turn_word(start / 32u) << shift) | ((turn_word(start / 32u + 1u) >> 1u) >> (31u - shift));
}

// The sine of |x| plus some quarter turns. WGSL's may be off by 2^-11, and by more beyond pi. Whole turns
// are dropped in integers, as Payne and Hanek do, since a compiler may reassociate floats.
fn turned_sine(x: f32, quarters: u32) -> f32 {
  let bits = magnitude_bits(x);
  let mantissa = (bits & 0x7fffffu) | 0x800000u;
  let start = max(bits >> 23u, 118u) - 118u;
  let carry = u32(f32(mantissa) * f32(turn_bits(start + 32u)) * 0x1p-32f);
  let turns = mantissa * turn_bits(start) + carry;
  let small = bits < 0x3f490fdbu;
  let quadrant = select((turns + 0x20000000u) >> 30u, 0u, small);
  let t = select(f32(bitcast<i32>(turns - (quadrant << 30u))) * (6.283185307179586 * 0x1p-32), abs(x), small);
  let s = t * t;
  let sine = t * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s / 362880.0))));
  let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s / 3628800.0))));
  let phase = quadrant + quarters;
  let result = bitcast<u32>(select(sine, cosine, (phase & 1u) == 1u)) ^ ((phase & 2u) << 30u);
  return select(nan(), bitcast<f32>(result), is_finite(x));
}

fn float_sin(x: f32) -> f32 {
  return turned_sine(x, (bitcast<u32>(x) >> 31u) * 2u);
}

fn float_cos(x: f32) -> f32 {
  return turned_sine(x, 1u);
}

// Taylor's series within an eighth of a turn, unfolded by symmetry.
fn float_atan2(y: f32, x: f32) -> f32 {
  let low = min(magnitude_bits(x), magnitude_bits(y));
  let high = max(magnitude_bits(x), magnitude_bits(y));
  let slope = select(select(from_bits(low) / from_bits(high), 1.0, low == high), 0.0, low == 0u);
  let far = slope > 0.41421356;
  let t = select(slope, (slope - 1.0) / (slope + 1.0), far);
  let s = t * t;
  let tail = 1.0 / 9.0 + s * (-1.0 / 11.0 + s * (1.0 / 13.0 - s / 15.0));
  var angle = t * (1.0 + s * (-1.0 / 3.0 + s * (0.2 + s * (-1.0 / 7.0 + s * tail))));
  angle = select(angle, 0.7853981634 + angle, far);
  angle = select(angle, 1.5707963268 - angle, magnitude_bits(y) > magnitude_bits(x));
  angle = select(angle, 3.1415926536 - angle, bitcast<i32>(x) < 0);
  return select(copy_sign(angle, y), nan(), is_nan(x) | is_nan(y));
}

fn float_sqrt(x: f32) -> f32 {
  return select(select(x, sqrt(x), is_finite(x) & !is_zero(x)), nan(), x < 0.0);
}

fn float_rsqrt(x: f32) -> f32 {
  let result = select(select(inverseSqrt(x), 0.0, is_inf(x)), copy_sign(infinity(), x), is_zero(x));
  return select(result, nan(), (x < 0.0) | is_nan(x));
}

fn sigmoid(x: f32) -> f32 {
  let small = exp(-abs(x));
  return select(select(small, 1.0, x >= 0.0) / (1.0 + small), x, is_nan(x));
}

fn float_tanh(x: f32) -> f32 {
  let s = x * x;
  let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
  let small = exp(-2.0 * abs(x));
  return select(copy_sign((1.0 - small) / (1.0 + small), x), series, (abs(x) < 0.25) | is_nan(x));
}

// Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
fn erf(x: f32) -> f32 {
  let s = x * x;
  let series = 1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0 + s * (1.0 / 216.0 - s / 1320.0))));
  let a = min(abs(x), 10.0);
  let t = 1.0 / (1.0 + 0.3275911 * a);
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return select(copy_sign(1.0 - tail * exp(-a * a), x), 1.1283791671 * x * series, (a < 0.5) | is_nan(x));
}

// A power from -31 to 31 by multiplication, so that 10 cubed is exactly 1000.
fn multiplied(base: f32, power: i32) -> f32 {
  let first = select(base, 1.0 / base, power < 0);
  let second = first * first;
  let fourth = second * second;
  let eighth = fourth * fourth;
  let used = (vec4i(abs(power)) & vec4i(1, 2, 4, 8)) != vec4i(0);
  let factors = select(vec4f(1.0), vec4f(first, second, fourth, eighth), used);
  return factors.x * factors.y * factors.z * factors.w * select(1.0, eighth * eighth, abs(power) >= 16);
}

fn float_pow(base: f32, power: f32) -> f32 {
  let whole = floor(power) == power;
  var size = exp2(float_log2(abs(base)) * power);
  size = select(size, multiplied(abs(base), i32(power)), whole & (abs(power) < 32.0));
  let limit = select(select(0.0, infinity(), (abs(base) > 1.0) == (power > 0.0)), 1.0, abs(base) == 1.0);
  size = select(size, limit, is_zero(base) | is_inf(base) | is_inf(power));
  let odd = whole & (abs(power) < 16777216.0) & ((i32(power) & 1) == 1);
  let unreal = is_nan(base) | is_nan(power) | ((base < 0.0) & !whole & is_finite(base));
  let result = select(select(size, copy_sign(size, base), odd), nan(), unreal);
  return select(result, 1.0, is_zero(power) | float_eq(base, 1.0));
}

// a * b % m, where b < m < 2^24 and a < 2^25. The f32 quotient is off by a few, so what it leaves is small.
fn multiply_modulo(a: u32, b: u32, m: u32) -> u32 {
  return (a * b - u32(f32(a) * f32(b) / f32(m)) * m + 64u * m) % m;
}

// Exact, unlike a - b * trunc(a / b): a's mantissa times a power of two, modulo b's mantissa.
fn float_fmod(a: f32, b: f32) -> f32 {
  let bits = vec2u(magnitude_bits(a), magnitude_bits(b));
  let exponents = max(bits >> vec2u(23u), vec2u(1u));
  let mantissas = bits - ((exponents - 1u) << vec2u(23u));
  let gap = max(exponents.x, exponents.y) - exponents.y;
  let m = max(mantissas.y, 1u);
  var power = (1u << (gap >> 3u)) % m;
  power = multiply_modulo(power << ((gap >> 2u) & 1u), power, m);
  power = multiply_modulo(power << ((gap >> 1u) & 1u), power, m);
  power = multiply_modulo(power << (gap & 1u), power, m);
  let left = f32(multiply_modulo(mantissas.x, power, m)) * 0x1p-23f;
  let result = select(copy_sign(left * from_bits(exponents.y << 23u), a), a, bits.x < bits.y);
  return select(result, nan(), !is_finite(a) | is_nan(b) | is_zero(b));
}

// Whether a truncated division by b that leaves `left` is one step above the floored one.
fn is_past_zero(left: f32, b: f32) -> bool {
  return !is_zero(left) & ((left < 0.0) != (b < 0.0));
}

fn float_remainder(a: f32, b: f32) -> f32 {
  let left = float_fmod(a, b);
  return select(left, left + b, is_past_zero(left, b));
}

fn float_floor_divide(a: f32, b: f32) -> f32 {
  let left = float_fmod(a, b);
  let floored = select(round((a - left) / b) - f32(is_past_zero(left, b)), left, is_nan(left));
  return select(floored, float_div(a, b), is_zero(b));
}

// Rounds to nearest even in integers: pack2x16float may truncate, and mishandles what overflows.
fn half_bits(x: f32) -> u32 {
  let bits = magnitude_bits(x);
  var half = (bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u;
  half = select(half, u32(round(abs(x) * 16777216.0)), bits < 0x38800000u);
  half = select(half, select(0x7c00u, 0x7e00u, is_nan(x)), bits >= 0x477ff000u);
  return half | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn pack_halves(x: vec4f) -> vec2u {
  return vec2u(half_bits(x.x) | (half_bits(x.y) << 16u), half_bits(x.z) | (half_bits(x.w) << 16u));
}

fn round_to_f16(x: f32) -> f32 {
  let beyond = select(copy_sign(infinity(), x), x, is_nan(x));
  return select(unpack2x16float(half_bits(x)).x, beyond, magnitude_bits(x) >= 0x477ff000u);
}

fn round_to_bf16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, is_nan(x));
}

fn fit_cache(x: f32) -> f32 {
  if ((magnitude_bits(x) >= 0x477ff000u) & is_finite(x)) { raise_cache(); }
  return x;
}

// `%` is wrong for negative operands on some drivers, so every remainder is built from division.
fn floor_divide(a: i32, b: i32) -> i32 {
  let quotient = a / b;
  return quotient - i32((quotient * b != a) & ((a ^ b) < 0));
}

fn divisor(b: i32) -> i32 {
  if (b == 0) { raise_division(); }
  return b;
}

// Two rounds of squaring and multiplying, on a result, a square and what is left of the power.
fn square_twice(state: vec3i) -> vec3i {
  let square = state.y * state.y;
  let factor = select(1, state.y, (state.z & 1) != 0) * select(1, square, (state.z & 2) != 0);
  return vec3i(state.x * factor, square * square, state.z >> 2u);
}

fn square_eight_times(state: vec3i) -> vec3i {
  return square_twice(square_twice(square_twice(square_twice(state))));
}

fn int_pow(base: i32, power: i32) -> i32 {
  let halfway = square_eight_times(square_eight_times(vec3i(1, base, power)));
  let result = square_eight_times(square_eight_times(halfway)).x;
  return select(result, 0, (power < 0) & (abs(base) != 1));
}

// int64 lives in an i32, so a result that leaves that range fails the call. `estimate` is the same
// result in f32: a wrapped one differs from it by 2^31 or more.
fn exact(result: i32, estimate: f32) -> i32 {
  if (!is_finite(estimate) | (abs(f32(result) - estimate) > 1e9)) { raise_overflow(); }
  return result;
}

// PyTorch leaves the result for infinity and NaN undefined, and T5 makes one only to discard it.
fn float_to_int64(x: f32) -> i32 {
  if (is_finite(x) & ((x >= 2147483648.0) | (x < -2147483648.0))) { raise_overflow(); }
  return select(0, i32(x), is_finite(x));
}

fn checked_index(position: i32, size: i32) -> i32 {
  let within = u32(position) < u32(size);
  if (!within) { raise_index(); }
  return select(0, position, within);
}

fn asserted(holds: bool) -> bool {
  if (!holds) { raise_assertion(); }
  return holds;
}

fn silu4(x: vec4f) -> vec4f {
  return x * vec4f(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w));
}

fn log_add_exp(a: f32, b: f32) -> f32 {
  let high = float_max(a, b);
  return select(high, high + float_log1p(exp(-abs(a - b))), is_finite(a) & is_finite(b));
}

fn threefry_round(x: vec2u, turn: u32) -> vec2u {
  let sum = x.x + x.y;
  return vec2u(sum, ((x.y << turn) | (x.y >> (32u - turn))) ^ sum);
}

fn threefry_rounds(x: vec2u, turns: vec4u) -> vec2u {
  return threefry_round(threefry_round(threefry_round(threefry_round(x, turns.x), turns.y), turns.z), turns.w);
}

// The first word of Threefry-2x32 with 20 rounds, from Salmon and others' "Parallel random numbers".
fn threefry(key_low: i32, key_high: i32, position: i32, stream: i32) -> i32 {
  let key = bitcast<vec3u>(vec3i(key_low, key_high, key_low ^ key_high ^ 0x1bd11bda));
  let odd = vec4u(13u, 15u, 26u, 6u);
  let even = vec4u(17u, 29u, 16u, 24u);
  var x = bitcast<vec2u>(vec2i(position, stream)) + key.xy;
  x = threefry_rounds(x, odd) + key.yz + vec2u(0u, 1u);
  x = threefry_rounds(x, even) + key.zx + vec2u(0u, 2u);
  x = threefry_rounds(x, odd) + key.xy + vec2u(0u, 3u);
  x = threefry_rounds(x, even) + key.yz + vec2u(0u, 4u);
  return bitcast<i32>(threefry_rounds(x, odd).x + key.z);
}

// a * b + c + d in 64 bits, the low word first. It cannot overflow.
fn wide_product(a: u32, b: u32, c: u32, d: u32) -> vec2u {
  let low = (a & 0xffffu) * (b & 0xffffu) + (c & 0xffffu) + (d & 0xffffu);
  let left = (a >> 16u) * (b & 0xffffu) + (c >> 16u) + (low >> 16u);
  let right = (a & 0xffffu) * (b >> 16u) + (d >> 16u) + (left & 0xffffu);
  return vec2u(a * b + c + d, (a >> 16u) * (b >> 16u) + (left >> 16u) + (right >> 16u));
}

// A binary fraction of 64 bits times `last + 1`, rounded down. All are unsigned.
fn scale_fraction(high: i32, low: i32, last: i32) -> i32 {
  let words = bitcast<vec3u>(vec3i(high, low, last));
  let carry = wide_product(words.y, words.z, words.y, 0u).y;
  return bitcast<i32>(wide_product(words.x, words.z, words.x, carry).y);
}
