// Each round finds the leader of the candidates that rank below the last round's. So the first round's leader
// sums up all of them, and its weight is their total, relative to the best.
$ include "sampling/common.wgsl"

fn candidate(row: i32, i: i32) -> vec4f {
$ if is_final
  return load_finalist(row, i, 0);
$ else
  let score = load_score(row, i);
  return select(no_leader(), leader_of(score, i), is_finite(score));
$ endif
}

$ if is_final
fn store_logprob(row: i32, entry: i32, token: f32, score: f32, total: vec4f) {
  let logprob = (max(score, LOWEST) - total.x) - log(total.w);
  store_entry(row, entry, 0, token);
  store_entry(row, entry, 1, clamp(logprob, {{ unlikely }}, 0.0));
}
$ endif

fn run(group: i32, thread: i32) {
$ if is_final
  let row = group;
  let start = 0;
  let stop = {{ pieces * ranks }};
  var total = no_leader();
$ else
  let row = group / {{ pieces }};
  let piece = group % {{ pieces }};
  let start = piece * {{ piece }};
  let stop = min(start + {{ piece }}, {{ count }});
$ endif
  row_temperature = 1.0;
  var last = no_leader();
  for (var rank = 0; rank < {{ ranks }}; rank++) {
    var leader = no_leader();
    for (var i = start + thread; i < stop; i += {{ threads }}) {
      let other = candidate(row, i);
      let is_left = (rank == 0) | (other.x < last.x) | ((other.x == last.x) & (other.y > last.y));
      leader = combine(leader, select(no_leader(), other, is_left));
    }
    last = across_workgroup(leader, thread);
    workgroupBarrier();  // All have read this round's leader before the next round writes.
$ if is_final
    if (rank == 0) { total = last; }
    if (thread == 0) { store_logprob(row, rank + 1, last.y, last.x, total); }
$ else
    if (thread == 0) { store_finalist(row, piece * {{ ranks }} + rank, 0, vec4f(last.xyz, select(0.0, last.w, rank == 0))); }
$ endif
  }
$ if is_final
  let token = max(load_token(row), 0);
  if (thread == 0) { store_logprob(row, 0, f32(token), to_finite(load_score(row, token)), total); }
$ endif
}
