$ set name = format.name
// The {{ name }} format. A quad is four neighbouring weights of a block, and counts from 0 to 7.
struct {{ name }}_block { {% for plane in format.planes %}{{ plane.name }}: {{ field_type(plane) }}, {% endfor %}}
{{ format.functions }}
fn {{ name }}_codes(block: {{ name }}_block, quad: u32) -> u32 { return {{ format.codes }}; }
fn {{ name }}_scale(block: {{ name }}_block, quad: u32) -> f32 { return {{ format.scale }}; }
fn {{ name }}_minimum(block: {{ name }}_block, quad: u32) -> f32 { return {{ format.minimum or "0.0" }}; }

// A quad's codes as floats, each plus {{ 2 ** format.bits }}. Converting an integer is slow, so each code is
// put at the top of a half's mantissa, under the exponent at which it counts in ones.
fn {{ name }}_raised(block: {{ name }}_block, quad: u32) -> vec4f {
  let codes = {{ name }}_codes(block, quad);
  // This keeps the exponent in a register, where NVIDIA's compiler merges the mask and the OR into one instruction.
  let exponents = opaque({{ "%#x" % ((15 + format.bits) * 0x04000400) }}u);
  let mask = {{ "%#x" % ((1024 - 2 ** (10 - format.bits)) * 0x00010001) }}u;
  let even = unpack2x16float(((codes << {{ 10 - format.bits }}u) & mask) | exponents);
  let odd = unpack2x16float(((codes >> {{ format.bits - 2 }}u) & mask) | exponents);
  return vec4f(even.x, odd.x, even.y, odd.y);
}

fn {{ name }}_weights(block: {{ name }}_block, quad: u32) -> vec4f {
  let centred = {{ name }}_raised(block, quad) - {{ 2 ** format.bits + format.zero }}.0;
  return centred * {{ name }}_scale(block, quad){{ " - %s_minimum(block, quad)" % name if format.minimum }};
}
