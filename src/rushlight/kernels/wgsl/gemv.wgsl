// A few rows of x times a weight matrix. Bandwidth-bound, so each weight is read once, 16 bytes a thread.
// {{ lanes }} lanes split K; each thread works on {{ rows }} weight rows; x is staged in workgroup memory
// as planes, so that neighbouring lanes read neighbouring words.
$ set planes = block // 4
$ set stride = chunk + 1
$ set steps = chunk // lanes
$ set group_rows = threads // lanes * rows
$ set columns = group_rows // halves
$ set sums = group_rows + (1 if eps else 0)
var<workgroup> staged: array<vec4f, {{ tokens * planes * stride }}>;
var<workgroup> partials: array<f32, {{ tokens * sums * (lanes + 1) }}>;
$ if eps
var<workgroup> squares: array<f32, {{ tokens * threads }}>;
$ endif

$ if packed
// Converting to float is slow, so nibbles are put under an exponent instead, two to a shift: there they
// read as themselves plus 256 and plus 16. That excess, with the codes' own 8, comes off each block's sum.
const EXCESS = vec4f(264.0, 24.0, 264.0, 24.0);

fn floats(first: u32, second: u32) -> vec4f {
  let masked = vec4u(first, first, second, second) & vec4u(0x00078000u, 0x00780000u, 0x00078000u, 0x00780000u);
  return bitcast<vec4f>(masked | vec4u(0x43800000u, 0x41800000u, 0x43800000u, 0x41800000u));
}

fn accumulate(total: vec4f, word: u32, low: vec4f, high: vec4f) -> vec4f {
  return fma(floats(word >> 1u, word >> 9u), high, fma(floats(word << 15u, word << 7u), low, total));
}
$ endif

fn lane_sum(token: i32, row: i32) -> f32 {
  let first = (token * {{ sums }} + row) * {{ lanes + 1 }};
  var total = vec4f();
$ for i in range(0, lanes, 4)
  total += vec4f({% for j in range(4) %}partials[first + {{ i + j }}], {% endfor %});
$ endfor
  return total.x + total.y + total.z + total.w;
}

fn run(group: i32, thread: i32) {
  let lane = thread % {{ lanes }};
  let team = thread / {{ lanes }};
  let first_token = group % {{ token_groups }} * {{ tokens }};
  let first_column = group / {{ token_groups }} * {{ columns }};
  let column = first_column + team * {{ rows // halves }};
$ for t in range(tokens)
  var square{{ t }} = vec4f();
$ for r in range(rows)
  var sum{{ t }}_{{ r }} = 0.0;
$ endfor
$ endfor

$ if passes > 1
  for (var first = 0; first < {{ blocks }}; first += {{ chunk }}) {
$ else
  {
    const first = 0;
$ endif
    // The weights are asked for first, so that staging x hides their latency.
$ for s in range(steps)
    let block{{ s }} = first + lane + {{ s * lanes }};
$ for r in range(rows)
$ set where = "%d, column + %d" % (r % halves, r // halves)
$ if packed
    let w{{ s }}_{{ r }} = load_codes(({{ r % halves * n }} + min(column + {{ r // halves }}, {{ n - 1 }})) * {{ blocks }} + min(block{{ s }}, {{ blocks - 1 }}));
    let scale{{ s }}_{{ r }} = load_scale({{ where }}, block{{ s }} / {{ blocks_per_scale }});
$ else
    let w{{ s }}_{{ r }} = load_weight({{ where }}, block{{ s }});
$ endif
$ endfor
$ endfor

$ for i in range(0, chunk * planes, threads)
    if ({{ "true" if i + threads <= chunk * planes else "thread < %d" % (chunk * planes - i) }}) {
      let i = thread + {{ i }};
$ for t in range(tokens)
      let x{{ t }} = load_x(0, first_token + {{ t }}, first * {{ planes }} + i);
$ if eps
      square{{ t }} = fma(x{{ t }}, x{{ t }}, square{{ t }});
$ endif
      staged[({{ t * planes }} + i % {{ planes }}) * {{ stride }} + i / {{ planes }}] = x{{ t }}{{ " * load_gain(first * %d + i)" % planes if eps }};
$ endfor
    }
$ endfor
$ if eps
$ for t in range(tokens)
    squares[{{ t * threads }} + thread] = square{{ t }}.x + square{{ t }}.y + square{{ t }}.z + square{{ t }}.w;
$ endfor
$ endif
    workgroupBarrier();

$ for s in range(steps)
$ for t in range(tokens)
    {
$ for p in range(planes)
      let x{{ p }} = staged[{{ (t * planes + p) * stride + s * lanes }} + lane];
$ endfor
$ if packed
      let excess = EXCESS * (x0{% for p in range(1, planes) %} + x{{ p }}{% endfor %});
$ endif
$ for r in range(rows)
$ set w = "w%d_%d" % (s, r)
$ if packed
      var dot{{ r }} = -excess;
$ for j in range(4)
      dot{{ r }} = accumulate(dot{{ r }}, {{ w }}[{{ j }}], x{{ 2 * j }}, x{{ 2 * j + 1 }});
$ endfor
      sum{{ t }}_{{ r }} += (dot{{ r }}.x + dot{{ r }}.y + dot{{ r }}.z + dot{{ r }}.w) * scale{{ s }}_{{ r }};
$ else
$ for p in range(planes)
      sum{{ t }}_{{ r }} += dot({{ w }}{{ "[%d]" % p if planes > 1 }}, x{{ p }});
$ endfor
$ endif
$ endfor
    }
$ endfor
$ endfor
$ if passes > 1
    if (first + {{ chunk }} < {{ blocks }}) { workgroupBarrier(); }
$ endif
  }

$ for t in range(tokens)
$ for r in range(rows)
  partials[({{ t * sums + r }} + team * {{ rows }}) * {{ lanes + 1 }} + lane] = sum{{ t }}_{{ r }};
$ endfor
$ if eps
  if (team == 0) {
    partials[{{ (t * sums + group_rows) * (lanes + 1) }} + lane] = 0.0{% for i in range(0, threads, lanes) %} + squares[{{ t * threads + i }} + lane]{% endfor %};
  }
$ endif
$ endfor
  workgroupBarrier();

  if (thread < {{ tokens * columns }}) {
    let token = thread / {{ columns }};
    let row = thread % {{ columns }} * {{ halves }};
$ if eps
    let scale = float_rsqrt(lane_sum(token, {{ group_rows }}) / {{ k }}.0 + {{ eps }});
$ else
    let scale = 1.0;
$ endif
    var y = lane_sum(token, row) * scale;
$ if halves == 2
    y *= sigmoid(y) * lane_sum(token, row + 1) * scale;
$ endif
    store(0, first_token + token, first_column + thread % {{ columns }}, y);
  }
}
