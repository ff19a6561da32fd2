$ include "sampling/common.wgsl"

// One workgroup combines the pieces' leaders.
fn run(group: i32, thread: i32) {
  var leader = no_leader();
  for (var i = thread; i < {{ pieces }}; i += {{ threads }}) { leader = combine(leader, load_leader(i, 0)); }
  leader = across_workgroup(leader, thread);
$ if surveys
  if (thread == 0) { store_leader(0, 0, leader); }
  for (var i = thread; i < {{ histograms * tally_words }}; i += {{ threads }}) { {{ tallies }}[i] = 0u; }
$ else
  if (thread == 0) { store_token(0, select(-1, i32(leader.y), names_a_token(leader))); }
$ endif
}
