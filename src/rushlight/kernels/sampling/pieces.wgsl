$ include "sampling/common.wgsl"

// A workgroup finds the leader of one piece of the vocabulary.
fn run(group: i32, thread: i32) {
  let row = group / {{ pieces }};
  let piece = group % {{ pieces }};
$ if surveys
  row_temperature = temperature(row);
$ endif
  var leader = no_leader();
  for (var i = piece * {{ piece }} + thread; i < min((piece + 1) * {{ piece }}, {{ count }}); i += {{ threads }}) {
    let score = load_score(row, i);
$ if surveys
    keep_score(row, i, to_finite(score));
$ endif
    leader = combine(leader, leader_of(score, i));
  }
  leader = across_workgroup(leader, thread);
  if (thread == 0) { store_leader(row, piece, 0, leader); }
}
