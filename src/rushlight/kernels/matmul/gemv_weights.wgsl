// A lane's 32 weights of a row.
alias Rows = array<Weights, {{ rows }}>;
alias Sums = array<f32, {{ rows * tokens }}>;  // By row of weights, then by token.

$ if format
// They are one block, as it is stored.
alias Weights = Fetched;

fn fetch(half: i32, column: i32, segment: i32, lane: i32) -> Weights {
  return load_b(half, column, segment * {{ lanes }} + lane);
}
$ else
// They are floats, in runs of {{ run }} that lie a team apart.
alias Weights = array<vec4f, 8>;

fn fetch(half: i32, column: i32, segment: i32, lane: i32) -> Weights {
  var weights = array<vec4f, 8>();
$ for turn in range(32 // run)
  let run{{ turn }} = load_b(half, column, (segment * {{ 32 // run }} + {{ turn }}) * {{ lanes }} + lane);
$ for quad in range(run // 4)
  weights[{{ turn * run // 4 + quad }}] = run{{ turn }}{{ "[%d]" % quad if run > 4 }};
$ endfor
$ endfor
  return weights;
}
$ endif
