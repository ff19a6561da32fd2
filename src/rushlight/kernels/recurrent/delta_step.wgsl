$ include "recurrent/delta.wgsl"
$ set blocks = key_quads // bands

// A workgroup takes one head of one sequence. Its state is cut into {{ bands }} band(s) of rows, and a thread keeps four
// columns of one band in registers.
var<workgroup> for_keys: array<vec4f, {{ threads }}>;
var<workgroup> for_queries: array<vec4f, {{ threads }}>;
var<workgroup> products: array<vec3f, {{ bands }}>;
var<workgroup> squares: array<f32, {{ value_quads }}>;

fn band_sums(band: i32, column: i32) -> Sums {
  return Sums(for_keys[band * {{ value_quads }} + column], for_queries[band * {{ value_quads }} + column], products[band]);
}

fn run(group: i32, thread: i32) {
  let head = group % {{ heads }};
  let key_head = head / {{ sharing }};
  let segment = segment_at(group / {{ heads }});
  let column = thread % {{ value_quads }};
  let band = thread / {{ value_quads }};
  let first_row = band * {{ blocks }};
  let gain = load_gain(column);
$ for b in range(blocks)
  var block{{ b }} = read_block(segment.state_in, head, first_row + {{ b }}, column);
$ endfor

  for (var token = segment.first; token < segment.first + segment.length; token++) {
    // Everything is loaded before the first barrier, so that the loads overlap.
    let v = load_v(token, head, column);
    let gate = load_gate(token, head, column);
    let decay = float_exp(load_log_decay(token, head));
    let rate = load_rate(token, head);
    var sums = Sums();
$ for b in range(blocks)
    let k{{ b }} = load_k(token, key_head, first_row + {{ b }});
    sums = joined(sums, sums_of(block{{ b }}, load_q(token, key_head, first_row + {{ b }}), k{{ b }}));
$ endfor
    for_keys[thread] = sums.for_key;
    for_queries[thread] = sums.for_query;
    if (column == 0) { products[band] = sums.products; }
    workgroupBarrier();

    sums = band_sums(0, column);
$ for other in range(1, bands)
    sums = joined(sums, band_sums({{ other }}, column));
$ endfor
    let outcome = outcome_of(sums, v, decay, rate);
$ for b in range(blocks)
    block{{ b }} = block{{ b }} * decay + outer(k{{ b }}, outcome.change);
$ endfor
    if (band == 0) { squares[column] = dot(outcome.answer, outcome.answer); }
    workgroupBarrier();

    if (band == 0) {
      var total = 0.0;
      for (var i = 0; i < {{ value_quads }}; i++) { total += squares[i]; }
      store(token, head, column, outcome.answer * float_rsqrt(total / {{ 4.0 * value_quads }} + {{ norm_eps }}) * gain * gate);
    }
  }
$ for b in range(blocks)
  write_block(segment.state_out, head, first_row + {{ b }}, column, block{{ b }});
$ endfor
}
