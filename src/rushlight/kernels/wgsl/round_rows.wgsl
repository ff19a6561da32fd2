$ from "lanes.wgsl" import across, part
// {{ lanes }} lanes find each row's range, then round the row to the int8 codes that span it.
alias Run = {{ "vec4f" if run > 1 else "f32" }};
var<workgroup> ranges: array<vec2f, {{ threads }}>;

fn widest(a: vec2f, b: vec2f) -> vec2f { return vec2f(float_min(a.x, b.x), float_max(a.y, b.y)); }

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
  let scale = float_max((range.y - range.x) / 255.0, {{ eps }});
  let zero = clamp(-128.0 - round(range.x / scale), -128.0, 127.0);
  let inverse = 1.0 / scale;
  for (var i = lane; i < stop; i += {{ lanes }}) {
    // The codes less the zero point.
    store(row, i, clamp(round(load(row, i) * inverse), Run(-128.0 - zero), Run(127.0 - zero)) * scale);
  }
}
