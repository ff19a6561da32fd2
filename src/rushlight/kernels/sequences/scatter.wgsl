fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let line = job / {{ runs }};
  let inner = job - line * {{ runs }};
  let outer = line / {{ count }};
  let update = line - outer * {{ count }};
  let position = load_position(update);
  // A bad index has become 0 by now. The call will fail, but a cache must not lose its first row to that.
  if (atomicLoad(&{{ bad_index }}) != 0u) { return; }
$ if elected
  if (load_winner(position) != update) { return; }
$ else
  for (var later = update + 1; later < {{ count }}; later++) {
    if (load_position(later) == position) { return; }
  }
$ endif
  store(outer, position, inner, load(outer, update, inner));
}
