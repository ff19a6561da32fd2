$ from "lanes.wgsl" import shuffle_sums
$ include "matmul/gemv_blocks.wgsl" if format else "matmul/gemv_floats.wgsl"
$ include "matmul/gemv_inputs.wgsl"
$ include "matmul/gate.wgsl"

// {{ tokens }} row(s) of x times {{ teams * rows * rounds }} rows of weights. A team of {{ lanes }} lanes spans K in {{ passes }} pass(es),
// and takes {{ rows }} rows a round. Each round's weights are asked for during the round before.
$ set group_rows = teams * rows * rounds
$ set totals = tokens * (group_rows + (teams if eps else 0))
$ set parts = lanes // shuffled
$ set columns = group_rows // halves
alias Rows = array<Weights, {{ rows }}>;
alias Sums = array<f32, {{ rows * tokens }}>;  // By row of weights, then by token.

// {{ parts }} parts of each sum. After the rows of weights, each team has a row for the squares of x.
var<workgroup> partials: array<f32, {{ totals * (parts + 1) }}>;

// A gated product's rows alternate between its two halves.
fn fetch_rows(first_column: i32, team: i32, lane: i32, part: i32, round: i32) -> Rows {
  let column = first_column + (round * {{ teams }} + team) * {{ rows // halves }};
  return array({% for r in range(rows) %}fetch({{ r % halves }}, column + {{ r // halves }}, part, lane), {% endfor %});
}

$ if tokens > 1
// Each weight is decoded once for all the tokens.
fn multiply(weights: Rows, lane: i32) -> Sums {
  var sums = array<f32, {{ rows * tokens }}>();
$ for pair in range(4)
  {
$ for t in range(tokens)
    let x{{ t }} = mat2x4f(staged_quad({{ t }}, {{ 2 * pair }}, lane), staged_quad({{ t }}, {{ 2 * pair + 1 }}, lane));
$ endfor
$ for r in range(rows)
    let w{{ r }} = eight_weights(weights[{{ r }}], {{ pair }}u);
$ for t in range(tokens)
    sums[{{ r * tokens + t }}] = add_dot(add_dot(sums[{{ r * tokens + t }}], w{{ r }}[0], x{{ t }}[0]), w{{ r }}[1], x{{ t }}[1]);
$ endfor
$ endfor
  }
$ endfor
  return sums;
}
$ else
fn multiply(weights: Rows, x: Inputs) -> Sums {
  return array({% for r in range(rows) %}weights_dot(weights[{{ r }}], x), {% endfor %});
}
$ endif

fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

{#- A function that adds a team's sums, for one or more rows from `row` on, to `partials`. #}
$ macro keeper(name, count)
$ set spread = [count, shuffled] | min
fn {{ name }}(given: array<f32, {{ count }}>, row: i32, lane: i32, is_first: bool) {
  var sums = given;
{{ shuffle_sums("sums", count, shuffled) }}
  if (lane % {{ shuffled }} >= {{ spread }}) { return; }
$ for i in range(count // spread)
  let cell{{ i }} = (row * {{ tokens }} + {{ i * spread }} + lane % {{ spread }}) * {{ parts + 1 }} + lane / {{ shuffled }};
  if (!is_first) { sums[{{ i }}] += partials[cell{{ i }}]; }
  partials[cell{{ i }}] = sums[{{ i }}];
$ endfor
}
$ endmacro
{{ keeper("keep_sums", rows * tokens) }}
{{ keeper("keep_squares", tokens) }}

$ set folded = 8 if parts > 16 else parts
fn total(row: i32, token: i32) -> f32 {
  let first = (row * {{ tokens }} + token) * {{ parts + 1 }};
  return partials[first]{% for i in range(1, folded) %} + partials[first + {{ i }}]{% endfor %};
}

fn run(group: i32, thread: i32) {
  let lane = i32(u32(thread) % {{ lanes }});
  let team = i32(u32(thread) / {{ lanes }});
  let first_token = group % {{ token_groups }} * {{ tokens }};
  let first_column = group / {{ token_groups }} * {{ columns }};

  var ahead = fetch_rows(first_column, team, lane, 0, 0);
  var squares = array<f32, {{ tokens }}>();
  prepare_inputs(thread);
  for (var part = 0; part < {{ passes }}; part++) {
$ for t in range(tokens)
    squares[{{ t }}] += stage_inputs(first_token, {{ t }}, part, thread);
$ endfor
    workgroupBarrier();
$ if tokens == 1
    let x = inputs_of(array({% for quad in range(8) %}staged_quad(0, {{ quad }}, lane), {% endfor %}));
$ endif
    for (var round = 0; round < {{ rounds }}; round++) {
      let weights = ahead;
      let next = part * {{ rounds }} + round + 1;
      if (next < {{ passes * rounds }}) {
        ahead = fetch_rows(first_column, team, lane, next / {{ rounds }}, next % {{ rounds }});
      }
      keep_sums(multiply(weights, {{ "x" if tokens == 1 else "lane" }}), (round * {{ teams }} + team) * {{ rows }}, lane, part == 0);
    }
$ if eps
    if (part == {{ passes - 1 }}) { keep_squares(squares, {{ group_rows }} + team, lane, true); }
$ endif
    workgroupBarrier();
  }

$ if folded < parts
  for (var i = thread; i < {{ totals * folded }}; i += {{ threads }}) {
    let first = i / {{ folded }} * {{ parts + 1 }};
    var sum = 0.0;
    for (var j = i % {{ folded }}; j < {{ parts }}; j += {{ folded }}) { sum += partials[first + j]; }
    partials[first + i % {{ folded }}] = sum;
  }
  workgroupBarrier();
$ endif
  for (var i = thread; i < {{ tokens * columns }}; i += {{ threads }}) {
    let token = i / {{ columns }};
    let row = i % {{ columns }} * {{ halves }};
$ if eps
    let square = 0.0{% for team in range(teams) %} + total({{ group_rows + team }}, token){% endfor %};
    let scale = float_rsqrt(square / {{ k }}.0 + {{ eps }});
$ else
    let scale = 1.0;
$ endif
    var y = total(row, token) * scale;
$ if halves == 2
    y = gate(y) * total(row + 1, token) * scale;
$ endif
    store(0, first_token + token, first_column + i % {{ columns }}, y);
  }
}
