$ include "recurrent/delta.wgsl"

// A thread for each four columns of each state, with no barrier.
fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ segments * heads * value_quads }}) { return; }
  let column = job % {{ value_quads }};
  let head = job / {{ value_quads }} % {{ heads }};
  let key_head = head / {{ sharing }};
  let segment = segment_at(job / {{ heads * value_quads }});
  var source = segment.state_in;
  for (var token = segment.first; token < segment.first + segment.length; token++) {
    var sums = Sums();
    for (var row = 0; row < {{ key_quads }}; row++) {
      let block = read_block(source, head, row, column);
      sums = joined(sums, sums_of(block, load_q(token, key_head, row), load_k(token, key_head, row)));
    }
    let decay = float_exp(load_log_decay(token, head));
    let outcome = outcome_of(sums, load_v(token, head, column), decay, load_rate(token, head));
    store(token, head, column, outcome.answer);
    for (var row = 0; row < {{ key_quads }}; row++) {
      let block = read_block(source, head, row, column) * decay + outer(load_k(token, key_head, row), outcome.change);
      write_block(segment.state_out, head, row, column, block);
    }
    source = segment.state_out;
  }
}
