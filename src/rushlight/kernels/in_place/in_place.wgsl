fn run(group: i32, thread: i32) {
  let position = group * {{ threads }} + thread;
  if (position < {{ runs }}) { update(position); }
}
