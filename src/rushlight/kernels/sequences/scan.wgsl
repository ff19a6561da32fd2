fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let outer = job / {{ inner }};
  let inner = job - outer * {{ inner }};
  var total = {{ zero }};
$ if keyed
  var previous = 0;
$ endif
  for (var i = 0; i < {{ length }}; i++) {
    let element = load(outer, i, inner);
$ if keyed
    let key = load_key(outer, i, inner);
    let continues = i > 0 && key == previous;
    previous = key;
$ else
    let continues = i > 0;
$ endif
    if (continues) { total = {{ combine }}; } else { total = element; }
    store(outer, i, inner, total);
  }
}
