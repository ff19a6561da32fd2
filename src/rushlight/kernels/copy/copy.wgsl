fn run(group: i32, thread: i32) {
  let position = group * {{ threads }} + thread;
  if (position >= {{ rows * runs }}) { return; }
$ if rows == 1
  store(0, position, load(0, position));
$ else
  let row = position / {{ runs }};
  store(row, position - row * {{ runs }}, load(row, position - row * {{ runs }}));
$ endif
}
