$ from "lanes.wgsl" import across, part
$ include "rows/rounding.wgsl"

// {{ lanes }} lanes find each row's range, then round the row to the int8 codes that span it.
var<workgroup> ranges: array<vec2f, {{ threads }}>;

fn run(group: i32, thread: i32) {
  let lane = thread % {{ lanes }};
  let row = group * {{ threads // lanes }} + thread / {{ lanes }};
  let stop = select(0, {{ runs }}, row < {{ rows }});
  var range = vec2f();
  for (var i = lane; i < stop; i += {{ lanes }}) {
    let x = load(row, i);
$ for j in range(run)
    range = widest(range, vec2f({{ part("x", j, run) }}));
$ endfor
  }
{{ across("range", "ranges", "widest", lanes) }}
  let codes = fit_codes(range, {{ eps }});
  for (var i = lane; i < stop; i += {{ lanes }}) {
    store(row, i, through(codes, vec4f(load(row, i))){{ "" if run > 1 else ".x" }});
  }
}
