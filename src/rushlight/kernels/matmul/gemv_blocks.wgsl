$ set name = format.name
$ set quads_per_scale = 8 // format.scales_per_block
// A lane's 32 weights of a quantised matrix: one block, as it is stored.
alias Weights = {{ name }}_block;

// x in the order of the codes, and its sum under each of a block's scales.
struct Inputs { quads: array<vec4f, 8>, sums: vec2f }

fn fetch(half: i32, column: i32, part: i32, lane: i32) -> Weights {
  return load_b(half, column, part * {{ lanes }} + lane);
}

fn eight_weights(block: Weights, pair: u32) -> mat2x4f {
  let a = {{ name }}_weights(block, 2u * pair);
  let b = {{ name }}_weights(block, 2u * pair + 1u);
$ if format.evens_first
  return mat2x4f(a.x, b.x, a.y, b.y, a.z, b.z, a.w, b.w);
$ else
  return mat2x4f(a, b);
$ endif
}

fn inputs_of(quads: array<vec4f, 8>) -> Inputs {
  var x = Inputs(quads, vec2f());
$ for quad in range(0, 8, 2)
$ if format.evens_first
  x.quads[{{ quad }}] = vec4f(quads[{{ quad }}].xz, quads[{{ quad + 1 }}].xz);
  x.quads[{{ quad + 1 }}] = vec4f(quads[{{ quad }}].yw, quads[{{ quad + 1 }}].yw);
$ endif
  x.sums[{{ quad // quads_per_scale }}] += dot(quads[{{ quad }}] + quads[{{ quad + 1 }}], vec4f(1.0));
$ endfor
  return x;
}

// The scale, the codes' offset and the minimum are applied once to a sum, and not to every weight.
fn weights_dot(block: Weights, x: Inputs) -> f32 {
  var total = 0.0;
$ for first in range(0, 8, quads_per_scale)
  {
    var sum = x.sums[{{ loop.index0 }}] * -{{ 2 ** format.bits + format.zero }}.0;
$ for quad in range(first, first + quads_per_scale)
    sum = add_dot(sum, {{ name }}_raised(block, {{ quad }}u), x.quads[{{ quad }}]);
$ endfor
    total = fma(sum, {{ name }}_scale(block, {{ first }}u), total);
$ if format.minimum
    total -= {{ name }}_minimum(block, {{ first }}u) * x.sums[{{ loop.index0 }}];
$ endif
  }
$ endfor
  return total;
}
