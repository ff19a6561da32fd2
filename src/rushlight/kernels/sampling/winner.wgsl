$ include "sampling/common.wgsl"

// A workgroup combines one row's leaders.
fn run(row: i32, thread: i32) {
$ if surveys
  row_temperature = temperature(row);
$ endif
  var leader = no_leader();
  for (var i = thread; i < {{ pieces }}; i += {{ threads }}) { leader = combine(leader, load_leader(row, i, 0)); }
  leader = across_workgroup(leader, thread);
$ if surveys
  if (thread == 0) { store_leader(row, 0, 0, leader); }
  for (var i = thread; i < {{ histograms * tally_words }}; i += {{ threads }}) { {{ tallies }}[row * {{ histograms * tally_words }} + i] = 0u; }
$ else
  if (thread == 0) { store_token(row, select(-1, i32(leader.y), names_a_token(leader))); }
$ endif
}
