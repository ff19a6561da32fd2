// x is staged as 16-bit integers with a unit for each block, which is finer than f16 for all but a block's smallest.
// Their high and low bytes each meet the weights' codes in packed dot products, at a third of the cost of floats.
// A block has four vectors of bytes. A fifth holds the unit, the sum of each half, and the sum of both.
$ set name = format.name
$ set plane = staged_blocks + 2
$ set quads_per_scale = 8 // format.scales_per_block
$ set is_signed = format.bits == 8
var<workgroup> staged: array<vec4u, {{ tokens * 5 * plane }}>;

// The largest number that two signed bytes make.
const LARGEST = 127.0 * 256.0 + 127.0;

// A word of high bytes and a word of low ones. Adding 1.5 * 2^23 rounds a number into the lowest bits of
// the sum, and 128 more makes up for the low byte's sign.
fn as_bytes(x: vec4f, shrink: f32) -> vec2u {
  let bits = bitcast<vec4u>(fma(x, vec4f(shrink), vec4f(12582912.0 + 128.0)));
  let even = (bits.x & 0xffffu) | (bits.z << 16u);
  let odd = (bits.y & 0xffffu) | (bits.w << 16u);
  let high = ((even >> 8u) & 0x00ff00ffu) | (odd & 0xff00ff00u);
  return vec2u(high, ((even & 0x00ff00ffu) | ((odd << 8u) & 0xff00ff00u)) ^ 0x80808080u);
}

// The products of two quads of codes with the high bytes of eight elements, and with the low ones.
fn add_dots(sums: vec2i, first: u32, second: u32, bytes: vec4u) -> vec2i {
  let high = sums.x + dot4I8Packed(first, bytes.x) + dot4I8Packed(second, bytes.z);
  return vec2i(high, sums.y + dot4I8Packed(first, bytes.y) + dot4I8Packed(second, bytes.w));
}

fn joined(sums: vec2i) -> f32 { return f32(sums.x * 256 + sums.y); }

// Four neighbouring threads stage a block together.
fn stage_eight(token: i32, i: u32, low: vec4f, high: vec4f) {
  // Compared as integers, so that a NaN is the greatest and reaches the result through the unit.
  let magnitude = vec4u(opaque(0x7fffffffu));
  let peaks = max(bitcast<vec4u>(low) & magnitude, bitcast<vec4u>(high) & magnitude);
  var bits = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 27u << 23u);  // So that it has a reciprocal.
  bits = max(bits, subgroupShuffleXor(bits, 1u));
  let peak = bitcast<f32>(max(bits, subgroupShuffleXor(bits, 2u)));
  let unit = peak * (1.0 / LARGEST);
  let bytes = vec4u(as_bytes(low, 1.0 / unit), as_bytes(high, 1.0 / unit));
  staged[(u32(token) * 5 + i % 4) * {{ plane }} + i / 4] = bytes;

  let own = joined(add_dots(vec2i(), 0x01010101u, 0x01010101u, bytes));
  let half = own + subgroupShuffleXor(own, 1u);
  let other = subgroupShuffleXor(half, 2u);
  if (i % 4 == 0) {
    staged[(u32(token) * 5 + 4) * {{ plane }} + i / 4] = bitcast<vec4u>(vec4f(1.0, half, other, half + other) * unit);
  }
}

fn multiply(given: Sums, weights: Rows, block: i32) -> Sums {
  var sums = given;
$ for r in range(rows)
$ for quad in range(8)
  let codes{{ r }}_{{ quad }} = {{ name }}_codes(opened(weights[{{ r }}]), {{ quad }}u){{ " ^ 0x80808080u" if is_signed }};
$ endfor
$ endfor
$ for t in range(tokens)
  {
$ for pair in range(4)
    let x{{ pair }} = staged[{{ (t * 5 + pair) * plane }} + block];
$ endfor
    let measures = bitcast<vec4f>(staged[{{ (t * 5 + 4) * plane }} + block]);
$ for r in range(rows)
$ for first in range(0, 8, quads_per_scale)
$ set x_sum = "measures.w" if quads_per_scale == 8 else "measures[%d]" % loop.index
$ set sum = "sums[%d]" % (r * tokens + t)
    {
      var dots = vec2i();
$ for quad in range(first, first + quads_per_scale, 2)
      dots = add_dots(dots, codes{{ r }}_{{ quad }}, codes{{ r }}_{{ quad + 1 }}, x{{ quad // 2 }});
$ endfor
      let centred = joined(dots) * measures.x{{ " - %d.0 * %s" % (format.zero - 128 * is_signed, x_sum) if format.zero != 128 * is_signed }};
      {{ sum }} = fma(centred, {{ name }}_scale(opened(weights[{{ r }}]), {{ first }}u), {{ sum }});
$ if format.minimum
      {{ sum }} -= {{ name }}_minimum(opened(weights[{{ r }}]), {{ first }}u) * {{ x_sum }};
$ endif
    }
$ endfor
$ endfor
  }
$ endfor
  return sums;
}
