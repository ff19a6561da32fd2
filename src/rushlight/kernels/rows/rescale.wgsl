$ from "lanes.wgsl" import across, part
// Softmax and the norms: {{ lanes }} lanes measure each row, then rescale it.
var<workgroup> firsts: array<f32, {{ threads }}>;
var<workgroup> seconds: array<f32, {{ threads }}>;

fn plus(a: f32, b: f32) -> f32 { return a + b; }

{#- Opens a loop over a lane's runs. A constant count lets the compiler issue all their loads at once. #}
$ macro each_run()
$ if lanes == threads and runs is integer and runs % lanes == 0
  for (var turn = 0; turn < {{ runs // lanes }}; turn++) {
    let i = turn * {{ lanes }} + lane;
$ else
  for (var i = lane; i < select(0, {{ runs }}, row < {{ rows }}); i += {{ lanes }}) {
$ endif
$ endmacro

fn run(group: i32, thread: i32) {
  let lane = thread % {{ lanes }};
  let row = group * {{ threads // lanes }} + thread / {{ lanes }};
$ if softmax or center
  var origin = {{ "-infinity()" if softmax else "0.0" }};
{{ each_run() }}
    let x = load(row, i);
$ for j in range(run)
    origin = {{ "float_max" if softmax else "plus" }}(origin, {{ part("x", j, run) }});
$ endfor
  }
{{ across("origin", "firsts", "float_max" if softmax else "plus", lanes) }}
$ if center
  origin /= f32({{ runs * run }});
$ endif
$ else
  let origin = 0.0;
$ endif
  var total = 0.0;
{{ each_run() }}
    let x = load(row, i) - origin;
    let terms = {{ "exp(x)" if softmax else "x * x" }};
$ for j in range(run)
    total += {{ part("terms", j, run) }};
$ endfor
  }
{{ across("total", "seconds", "plus", lanes) }}
$ if softmax
  let scale = select(nan(), 1.0 / total, is_finite(origin));
$ else
  let scale = float_rsqrt(total / f32({{ runs * run }}) + {{ eps }});
$ endif
{{ each_run() }}
    let x = load(row, i) - origin;
    store(row, i, {{ "exp(x) * scale" if softmax else "x * scale * load_gain(i)" }});
  }
}
