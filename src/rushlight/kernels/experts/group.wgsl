// A counting sort, with a workgroup for each expert. Each thread takes a stretch of the tokens, and counts
// their choices of lower experts (x) and of this one (y). Then it gives rows to the latter, in order.
var<workgroup> counts: array<vec2i, {{ threads }}>;

fn run(expert: i32, thread: i32) {
  let stretch = ({{ tokens }} + {{ threads - 1 }}) / {{ threads }};
  let first = thread * stretch * {{ top_k }};
  let end = min((thread + 1) * stretch, {{ tokens }}) * {{ top_k }};
  var count = vec2i();
  for (var i = first; i < end; i++) {
    let choice = load_choice(i / {{ top_k }}, i % {{ top_k }});
    count += vec2i(i32(choice < expert), i32(choice == expert));
  }
  counts[thread] = count;
  workgroupBarrier();

  var row = 0;
  for (var other = 0; other < {{ threads }}; other++) {
    row += counts[other].x + select(0, counts[other].y, other < thread);
  }
  if (thread == 0) { store_group(expert, row); }
  if (thread == 0 && expert == 0) { store_group({{ experts }}, {{ tokens }} * {{ top_k }}); }
  for (var i = first; i < end; i++) {
    if (load_choice(i / {{ top_k }}, i % {{ top_k }}) == expert) {
      store_row(i / {{ top_k }}, i % {{ top_k }}, row);
      store_token(row, i / {{ top_k }});
      store_group({{ experts + 1 }} + row, expert);
      row++;
    }
  }
}
