// Each run holds the first {{ kept }} in sorted order of {{ span }} elements, and {{ ways }} runs are merged into one.
// An element finds its own place there by counting what comes before it in each of them.
fn key_at(row: i32, i: i32) -> i32 {
$ if span > 1
  return load(row, i);
$ else
  return {{ "~" if descending }}{{ "sort_key" if floats }}(load(row, i));
$ endif
}

fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let row = job / {{ width }};
  let i = job - row * {{ width }};
  let own = i / {{ kept }};
  var rank = i - own * {{ kept }};
  if (own * {{ span }} + rank >= {{ length }}) { return; }
  let key = key_at(row, i);
  let merged = own / {{ ways }};
  let stop = min((merged + 1) * {{ ways }}, ({{ length }} + {{ span - 1 }}) / {{ span }});
  for (var other = merged * {{ ways }}; other < stop && rank < {{ room }}; other++) {
$ if kept == 1
    let rival = key_at(row, other);
    rank += i32(rival < key || (rival == key && other < own));
$ else
    var low = 0;
    var high = select(min({{ kept }}, {{ length }} - other * {{ span }}), 0, other == own);
    while (low < high) {
      let middle = (low + high) / 2;
      let rival = key_at(row, other * {{ kept }} + middle);
      if (rival < key || (rival == key && other < own)) { low = middle + 1; } else { high = middle; }
    }
    rank += low;
$ endif
  }
  if (rank >= {{ room }}) { return; }
  store_place(row, merged * {{ room }} + rank, {{ "load_place(row, i)" if span > 1 else "i" }});
$ if not last
  store_key(row, merged * {{ room }} + rank, key);
$ endif
}
