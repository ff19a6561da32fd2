// Storing leaves one of this call's updates at each position in use; the maximum then leaves the last.
fn run(group: i32, thread: i32) {
  let update = group * {{ threads }} + thread;
  if (update < {{ jobs }}) { {{ atomic }}(&{{ winners }}[load_position(update)], update); }
}
