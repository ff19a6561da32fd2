$ include "sampling/common.wgsl"

// A workgroup finds the leader of one piece of the vocabulary.
fn run(group: i32, thread: i32) {
  var leader = no_leader();
  for (var i = group * {{ piece }} + thread; i < min((group + 1) * {{ piece }}, {{ count }}); i += {{ threads }}) {
    let score = load_score(i);
$ if surveys
    keep_score(i, to_finite(score));
$ endif
    leader = combine(leader, leader_of(score, i));
  }
  leader = across_workgroup(leader, thread);
  if (thread == 0) { store_leader(group, 0, leader); }
}
