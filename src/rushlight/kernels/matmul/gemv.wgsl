$ from "lanes.wgsl" import shuffle_sums
$ include "matmul/gate.wgsl"
$ include "matmul/gemv_weights.wgsl"
$ include "matmul/gemv_planes.wgsl" if in_planes else "matmul/gemv_floats.wgsl"
$ include "matmul/gemv_inputs.wgsl"

// {{ tokens }} row(s) of x times {{ sets * rows }} rows of weights, in {{ passes }} pass(es) over K. A team of {{ lanes }} lanes takes
// {{ rows }} row(s) at a time, in steps of {{ segments }} block(s) a lane. The first step's weights are asked for before x is.
$ if fetches_first
// The next step's weights are asked for before this step's are multiplied, at the cost of registers for both.
$ endif
$ set parts = lanes // shuffled
$ set stride = parts + 1 - parts % 2
$ set columns = sets * rows // halves
$ set count = rows * tokens
$ set stores_at_once = tokens == parts == passes == 1 and rows <= lanes
{#- Direct3D's FXC, which has no subgroups, refuses a loop with barriers if threads leave an inner loop at different turns. #}
$ set loops_in_step = passes > 1 and shuffled == 1
alias Step = array<Rows, {{ segments }}>;

$ if eps
var<workgroup> squared: array<f32, {{ tokens * teams * parts }}>;
$ endif

// A gated product's rows alternate between its two halves.
fn fetch_step(first_column: i32, number: i32, step: i32, lane: i32) -> Step {
  let column = first_column + min(number, {{ sets - 1 }}) * {{ rows // halves }};
  return array<Rows, {{ segments }}>(
$ for s in range(segments)
    array<Weights, {{ rows }}>({% for r in range(rows) %}fetch({{ r % halves }}, column + {{ r // halves }}, step * {{ segments }} + {{ s }}, lane), {% endfor %}),
$ endfor
  );
}

fn multiply_step(given: Sums, weights: Step, first_block: i32) -> Sums {
  var sums = given;
$ for s in range(segments)
  sums = multiply(sums, weights[{{ s }}], first_block + {{ s * lanes }});
$ endfor
  return sums;
}

fn norm_of(square: f32) -> f32 { return {{ "float_rsqrt(square / %d.0 + %s)" % (k, eps) if eps else "1.0" }}; }

$ if stores_at_once
// A team is one subgroup, and meets all of K in one pass, so its sums are whole.
fn finish(given: Sums, column: i32, lane: i32, scale: f32) {
  var sums = given;
{{ shuffle_sums("sums", rows, lanes) }}
  var y = sums[0] * scale;
$ if halves == 2
  y = gate(y) * subgroupShuffleXor(y, 1u);
$ endif
  if (lane < {{ rows }} && lane % {{ halves }} == 0) { store(0, 0, column + lane / {{ halves }}, y); }
}
$ else
// {{ parts }} part(s) of each sum. After the rows of weights comes a row for the squares of x.
var<workgroup> partials: array<f32, {{ (sets * rows + 1) * tokens * stride }}>;

// Adds a team's sums for its set of rows to `partials`.
$ set spread = [count, shuffled] | min
fn keep(given: Sums, number: i32, lane: i32, is_first: bool) {
  var sums = given;
{{ shuffle_sums("sums", count, shuffled) }}
  if (lane % {{ shuffled }} >= {{ spread }}) { return; }
$ for i in range(count // spread)
  let cell{{ i }} = (number * {{ count }} + {{ i * spread }} + lane % {{ spread }}) * {{ stride }} + lane / {{ shuffled }};
  if (!is_first) { sums[{{ i }}] += partials[cell{{ i }}]; }
  partials[cell{{ i }}] = sums[{{ i }}];
$ endfor
}

fn total(row: i32, token: i32) -> f32 {
  let first = (row * {{ tokens }} + token) * {{ stride }};
  return partials[first]{% for i in range(1, parts) %} + partials[first + {{ i }}]{% endfor %};
}
$ endif

fn run(group: i32, thread: i32) {
  let lane = i32(u32(thread) % {{ lanes }});
  let team = i32(u32(thread) / {{ lanes }});
  let first_token = group % {{ token_groups }} * {{ tokens }};
  let first_column = group / {{ token_groups }} * {{ columns }};

  var ahead = fetch_step(first_column, team, 0, lane);
  var squares = array<f32, {{ tokens }}>();
  prepare_inputs(thread);
  for (var part = 0; part < {{ passes }}; part++) {
$ for t in range(tokens)
    squares[{{ t }}] += stage_inputs(first_token, {{ t }}, part, thread);
$ endfor
$ if eps
    if (part == {{ passes - 1 }}) {
$ for t in range(tokens)
$ for level in range(shuffled.bit_length() - 1)
      squares[{{ t }}] += subgroupShuffleXor(squares[{{ t }}], {{ 2 ** level }}u);
$ endfor
      if (thread % {{ shuffled }} == 0) { squared[{{ t * teams * parts }} + thread / {{ shuffled }}] = squares[{{ t }}]; }
$ endfor
    }
$ endif
    workgroupBarrier();

    var sums = array<f32, {{ count }}>();
$ if stores_at_once
    let scale = norm_of(0.0{% for team in range(teams if eps else 0) %} + squared[{{ team }}]{% endfor %});
$ endif
    var number = team;
    var step = 0;
$ if loops_in_step
    for (var turn = 0; turn < {{ -(-sets // teams) * steps }}; turn++) {
      if (number >= {{ sets }}) { continue; }
$ else
    while (number < {{ sets }}) {
$ endif
      let weights = ahead;
      let first_block = step * {{ segments * lanes }} + lane;
$ if not fetches_first
      sums = multiply_step(sums, weights, first_block);
$ endif
      let finished = number;
      step = select(step + 1, 0, step == {{ steps - 1 }});
      number += select(0, {{ teams }}, step == 0);
      let next_part = part + i32(number >= {{ sets }});
      if (next_part < {{ passes }}) {
        ahead = fetch_step(first_column, select(team, number, next_part == part), next_part * {{ steps }} + step, lane);
      }
$ if fetches_first
      sums = multiply_step(sums, weights, first_block);
$ endif
      if (step == 0) {
$ if stores_at_once
        finish(sums, first_column + finished * {{ rows // halves }}, lane, scale);
$ else
        keep(sums, finished, lane, part == 0);
$ endif
        sums = array<f32, {{ count }}>();
      }
    }
$ if stores_at_once
  }
$ else
$ if eps
    // The last threads, since theirs is the team with the least work.
$ if loops_in_step
    for (var start = 0; start < {{ tokens * parts }}; start += {{ threads }}) {
      let i = start + {{ threads - 1 }} - thread;
      if (part < {{ passes - 1 }} || i >= {{ tokens * parts }}) { continue; }
$ else
    for (var i = {{ threads - 1 }} - thread; part == {{ passes - 1 }} && i < {{ tokens * parts }}; i += {{ threads }}) {
$ endif
      let first = i / {{ parts }} * {{ teams * parts }} + i % {{ parts }};
      let square = squared[first]{% for team in range(1, teams) %} + squared[first + {{ team * parts }}]{% endfor %};
      partials[({{ sets * count }} + i / {{ parts }}) * {{ stride }} + i % {{ parts }}] = square;
    }
$ endif
    workgroupBarrier();
  }

  for (var i = thread; i < {{ tokens * columns }}; i += {{ threads }}) {
    let token = i / {{ columns }};
    let row = i % {{ columns }} * {{ halves }};
    let scale = norm_of({{ "total(%d, token)" % (sets * rows) if eps else "0.0" }});
    var y = total(row, token) * scale;
$ if halves == 2
    y = gate(y) * total(row + 1, token) * scale;
$ endif
    store(0, first_token + token, first_column + i % {{ columns }}, y);
  }
$ endif
}
