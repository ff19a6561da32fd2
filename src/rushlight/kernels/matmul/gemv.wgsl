$ from "lanes.wgsl" import across
// A few rows of x times a weight matrix. Bandwidth-bound, so each weight is read once, 16 bytes a thread.
// {{ lanes }} lanes split K, and each thread works on {{ rows }} weight rows. x is staged in workgroup memory
// as planes, so that neighbouring lanes read neighbouring words.
$ set planes = block // 4
$ set stride = chunk + 1
$ set steps = chunk // lanes
$ set teams = threads // lanes
$ set columns = teams * rows // halves
$ set sums = columns * halves + (1 if eps else 0)
$ set folds = [lanes // 16, 1] | max
var<workgroup> staged: array<vec4f, {{ tokens * planes * stride }}>;
var<workgroup> partials: array<f32, {{ tokens * sums * (lanes + 1) }}>;
$ if eps
var<workgroup> squares: array<f32, {{ tokens * threads }}>;
$ endif

$ if rounding
$ include "matmul/rounded_row.wgsl"
var<workgroup> measures: array<vec3f, {{ threads }}>;

fn prepare_together(thread: i32) {
  let lane = thread;
  var measured = vec3f();
  for (var i = thread; i < {{ (k + 3) // 4 }}; i += {{ threads }}) { measured = join(measured, measure(i)); }
{{ across("measured", "measures", "join", threads) }}
  prepare(measured);
}
$ endif

$ if packed
struct Block { codes: vec4u, scale: f32 }

fn fetch(half: i32, column: i32, block: i32) -> Block {
  let row = half * {{ n }} + {{ "min(column, %d)" % (n - 1) if n % columns else "column" }};
  let codes = load_codes(row * {{ blocks }} + {{ "min(block, %d)" % (blocks - 1) if blocks % chunk else "block" }});
  return Block(codes, load_scale(half, column, i32(u32(block) / {{ blocks_per_scale }})));
}

// Converting integers is slow, so nibbles are put under a half's exponent instead, where they read as
// themselves plus 256, or plus 16 from four bits higher. That excess, with the codes' own 8, comes off
// each block's sum. The shifts keep it small, since it costs the sum as many bits.
const EXCESS = vec4f(264.0, 24.0, 264.0, 24.0);

fn accumulate(total: vec4f, word: u32, low: vec4f, high: vec4f) -> vec4f {
  // n * (n + 1) is even, so this adds 0. It keeps the exponents in registers, where NVIDIA's compiler
  // merges the mask and the OR into one instruction.
  let exponents = vec2u(0x5c005c00u, 0x4c004c00u) + (u32(sizes[0].x * (sizes[0].x + 1)) & 1u);
  let pairs = (vec2u(word << 2u, word >> 6u).xxyy & vec2u(0x003c003cu, 0x03c003c0u).xyxy) | exponents.xyxy;
  let halves = transpose(mat4x2f({% for c in "xyzw" %}unpack2x16float(pairs.{{ c }}), {% endfor %}));
  return fma(halves[1], high, fma(halves[0], low, total));
}
$ else
fn fetch(half: i32, column: i32, block: i32) -> {{ "array<vec4f, %d>" % planes if planes > 1 else "vec4f" }} {
  return load_weight(half, column, block);
}
$ endif

{#- The sum of `count` of the partial sums, `apart` from one another. #}
$ macro partial_sum(first, count, apart)
({% for i in range(count) %}{{ " + " if i }}partials[{{ first }} + {{ i * apart }}]{% endfor %})
{%- endmacro %}

fn row_sum(token: i32, row: i32) -> f32 {
  let first = (token * {{ sums }} + row) * {{ lanes + 1 }};
  return {{ partial_sum("first", folds if lanes > 32 else lanes, 1) }};
}

fn run(group: i32, thread: i32) {
  let lane = i32(u32(thread) % {{ lanes }});
  let team = i32(u32(thread) / {{ lanes }});
  let first_token = group % {{ token_groups }} * {{ tokens }};
  let first_column = group / {{ token_groups }} * {{ columns }};
  let column = first_column + team * {{ rows // halves }};
$ for t in range(tokens if eps else 0)
  var square{{ t }} = vec4f();
$ endfor

$ if rounding
  prepare_together(thread);
$ endif
$ if passes > 1
  for (var first = 0; first < {{ blocks }}; first += {{ chunk }}) {
$ else
  {
    const first = 0;
$ endif
    // The weights are asked for first, so that staging x hides their latency.
$ for s in range(steps)
$ for r in range(rows)
    let w{{ s }}_{{ r }} = fetch({{ r % halves }}, column + {{ r // halves }}, first + lane + {{ s * lanes }});
$ endfor
$ endfor
$ for i in range(0, chunk * planes, threads)
    if ({{ "true" if i + threads <= chunk * planes else "thread < %d" % (chunk * planes - i) }}) {
      let i = u32(thread) + {{ i }};
$ for t in range(tokens)
      let x{{ t }} = {{ "rounded(" if rounding else "load_x(0, first_token + %d, " % t }}first * {{ planes }} + i32(i));
$ if eps
      square{{ t }} = fma(x{{ t }}, x{{ t }}, square{{ t }});
$ endif
      staged[({{ t * planes }} + i % {{ planes }}) * {{ stride }} + i / {{ planes }}] = x{{ t }}{{ " * load_gain(first * %d + i32(i))" % planes if eps }};
$ endfor
    }
$ endfor
$ for t in range(tokens if eps else 0)
    squares[{{ t * threads }} + thread] = square{{ t }}.x + square{{ t }}.y + square{{ t }}.z + square{{ t }}.w;
$ endfor
    workgroupBarrier();

$ for t in range(tokens)
$ for r in range(rows)
    var sum{{ t }}_{{ r }} = 0.0;
$ endfor
$ for s in range(steps)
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
      dot{{ r }} = accumulate(dot{{ r }}, {{ w }}.codes[{{ j }}], x{{ 2 * j }}, x{{ 2 * j + 1 }});
$ endfor
      sum{{ t }}_{{ r }} += (dot{{ r }}.x + dot{{ r }}.y + dot{{ r }}.z + dot{{ r }}.w) * {{ w }}.scale;
$ else
$ for p in range(planes)
      sum{{ t }}_{{ r }} += dot({{ w }}{{ "[%d]" % p if planes > 1 }}, x{{ p }});
$ endfor
$ endif
$ endfor
    }
$ endfor
$ for r in range(rows)
    let cell{{ t }}_{{ r }} = ({{ t * sums + r }} + team * {{ rows }}) * {{ lanes + 1 }} + lane;
    partials[cell{{ t }}_{{ r }}] = sum{{ t }}_{{ r }}{{ " + select(0.0, partials[cell%d_%d], first > 0)" % (t, r) if passes > 1 }};
$ endfor
$ endfor
$ for t in range(tokens if eps else 0)
    if (team == 0) {
      partials[{{ ((t + 1) * sums - 1) * (lanes + 1) }} + lane] = 0.0{% for i in range(0, threads, lanes) %} + squares[{{ t * threads + i }} + lane]{% endfor %};
    }
$ endfor
    workgroupBarrier();
  }

$ if lanes > 32
  for (var i = thread; i < {{ tokens * sums * folds }}; i += {{ threads }}) {
    let first = i / {{ folds }} * {{ lanes + 1 }} + i % {{ folds }};
    partials[first] = {{ partial_sum("first", 16, folds) }};
  }
  workgroupBarrier();
$ endif
  for (var i = thread; i < {{ tokens * columns }}; i += {{ threads }}) {
    let token = i / {{ columns }};
    let row = i % {{ columns }} * {{ halves }};
$ if eps
    let scale = float_rsqrt(row_sum(token, {{ sums - 1 }}) / {{ k }}.0 + {{ eps }});
$ else
    let scale = 1.0;
$ endif
    var y = row_sum(token, row) * scale;
$ if halves == 2
    y *= sigmoid(y) * row_sum(token, row + 1) * scale;
$ endif
    store(0, first_token + token, first_column + i % {{ columns }}, y);
  }
}
