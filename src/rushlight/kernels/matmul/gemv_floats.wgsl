// A lane's 32 weights of a matrix that is read as floats, in runs of {{ run }} that lie a team apart.
alias Weights = array<vec4f, 8>;
alias Inputs = array<vec4f, 8>;

fn fetch(half: i32, column: i32, part: i32, lane: i32) -> Weights {
  var weights = array<vec4f, 8>();
$ for turn in range(32 // run)
  let run{{ turn }} = load_b(half, column, (part * {{ 32 // run }} + {{ turn }}) * {{ lanes }} + lane);
$ for quad in range(run // 4)
  weights[{{ turn * run // 4 + quad }}] = run{{ turn }}{{ "[%d]" % quad if run > 4 }};
$ endfor
$ endfor
  return weights;
}

fn eight_weights(weights: Weights, pair: u32) -> mat2x4f {
  return mat2x4f(weights[2u * pair], weights[2u * pair + 1u]);
}

fn inputs_of(quads: array<vec4f, 8>) -> Inputs { return quads; }

fn weights_dot(weights: Weights, x: Inputs) -> f32 {
  var sums = vec4f();
$ for quad in range(8)
  sums = fma(weights[{{ quad }}], x[{{ quad }}], sums);
$ endfor
  return sums.x + sums.y + sums.z + sums.w;
}
