$ from "lanes.wgsl" import across, part
// {{ lanes }} lanes reduce each part of each row.
$ if ranked
struct Total { value: {{ kind }}, place: i32 }

fn combine(a: Total, b: Total) -> Total {
$ if kind == "f32"
  let tied = sort_key(a.value) == sort_key(b.value);
  let better = !is_nan(a.value) & (is_nan(b.value) | (sort_key(b.value) {{ ranked }} sort_key(a.value)));
$ else
  let tied = a.value == b.value;
  let better = b.value {{ ranked }} a.value;
$ endif
  if (better || (tied && b.place < a.place)) { return b; }
  return a;
}
$ else
alias Total = {{ kind }};

fn combine(a: Total, b: Total) -> Total { return {{ combine }}; }
$ endif
var<workgroup> totals: array<Total, {{ threads }}>;

fn run(group: i32, thread: i32) {
  let lane = thread % {{ lanes }};
  let job = group * {{ threads // lanes }} + thread / {{ lanes }};
  let row = job / {{ parts }};
  let piece = job - row * {{ parts }};
  let stop = select(0, min((piece + 1) * {{ span }}, {{ runs }}), row < {{ rows }});
  var total = {{ "Total(%s, 0x7fffffff)" % identity if ranked else identity }};
  for (var i = piece * {{ span }} + lane; i < stop; i += {{ lanes }}) {
    let x = load(row, i);
$ for j in range(run)
$ if ranked
    total = combine(total, Total({{ part("x", j, run) }}, {{ "load_place(row, i * %d + %d)" % (run, j) if placed else "i * %d + %d" % (run, j) }}));
$ else
    total = combine(total, {{ part("x", j, run) }});
$ endif
$ endfor
  }
{{ across("total", "totals", "combine", lanes) }}
  if (lane == 0 && row < {{ rows }}) {
    store(row, piece, total{{ ".place" if ranked }});
$ if ranked and not last
    store_value(row, piece, total.value);
$ endif
  }
}
