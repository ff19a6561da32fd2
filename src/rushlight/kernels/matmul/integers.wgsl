$ from "lanes.wgsl" import grid_place
$ include "matmul/gate.wgsl"

// A {{ tile_m }} x {{ tile_n }} tile of a product, {{ step }} blocks of K at a time. Both operands are fetched one step ahead
// and staged as signed bytes, with the rows of the weights after those of x.
$ set name = format.name
$ set lines = tile_m + tile_n
$ set across = tile_n // thread_n
$ set down = tile_m // thread_m
$ set columns = tile_n // halves
$ set scales = format.scales_per_block
// Neighbouring threads stage different blocks. A gap after each block puts them in different banks.
$ set codes_stride = 2 * lines + gap
$ set factors_stride = lines + gap
var<workgroup> codes: array<vec4u, {{ step * codes_stride }}>;  // By block, by half of it, and by line.
// For x: the scale, and each half's sum. For weights: each half's scale, and then each half's minimum.
var<workgroup> factors: array<vec4f, {{ step * factors_stride }}>;

fn stage(block: i32, line: i32, low: vec4u, high: vec4u, factor: vec4f) {
  codes[block * {{ codes_stride }} + line] = low;
  codes[block * {{ codes_stride }} + {{ lines }} + line] = high;
  factors[block * {{ factors_stride }} + line] = factor;
}

// Each byte minus the format's zero. Its top bit is set first, so that it borrows nothing from the next.
fn centred(block: {{ name }}_block, first: u32) -> vec4u {
  let raw = vec4u({% for quad in range(4) %}{{ name }}_codes(block, first + {{ quad }}u), {% endfor %});
  let tops = vec4u(0x80808080u);
  return {{ "raw" if format.zero == 128 else "((raw | tops) - %#xu)" % (format.zero * 0x01010101) }} ^ tops;
}

fn fetch_a(i: i32, tile: vec2i, done: i32) -> array<vec4i, 3> {
  return load_a(0, tile.y * {{ tile_m }} + i / {{ step }}, done * {{ step }} + i % {{ step }});
}

// A gated tile holds the same columns of both halves.
fn fetch_b(i: i32, tile: vec2i, done: i32) -> Fetched {
  let line = min(i / {{ step }}, {{ tile_n - 1 }});
  return load_b(line / {{ columns }}, tile.x * {{ columns }} + line % {{ columns }}, done * {{ step }} + i % {{ step }});
}

// Converting an integer is slow. Added to the bits of 1.5 * 2^23, a small one becomes a float by itself.
fn as_float(sum: i32) -> f32 { return bitcast<f32>(0x4b400000 + sum) - 12582912.0; }

fn dot16(a: vec4u, b: vec4u) -> i32 {
  return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

struct Line { low: vec4u, high: vec4u, factor: vec4f }

fn staged(block: i32, line: i32) -> Line {
  let first = block * {{ codes_stride }} + line;
  return Line(codes[first], codes[first + {{ lines }}], factors[block * {{ factors_stride }} + line]);
}

fn add_block(sum: f32, a: Line, b: Line) -> f32 {
$ if scales == 1
  var total = fma(as_float(dot16(a.low, b.low) + dot16(a.high, b.high)), a.factor.x * b.factor.x, sum);
$ else
  let halves = vec2f(as_float(dot16(a.low, b.low)), as_float(dot16(a.high, b.high)));
  var total = fma(dot(halves, b.factor.xy), a.factor.x, sum);
$ endif
$ if format.minimum
  total -= {{ "(a.factor.y + a.factor.z) * b.factor.z" if scales == 1 else "dot(a.factor.yz, b.factor.zw)" }};
$ endif
  return total;
}

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }}, group % {{ tiles_m }});
  let own = {{ grid_place("thread", across) }};
$ for i in range(thread_m)
  var sums{{ i }} = vec4f();
$ endfor
  var ahead_a = fetch_a(thread, tile, 0);
  var ahead_b = fetch_b(thread, tile, 0);

  for (var done = 0; done < {{ steps }}; done++) {
    stage(thread % {{ step }}, thread / {{ step }}, bitcast<vec4u>(ahead_a[0]), bitcast<vec4u>(ahead_a[1]), bitcast<vec4f>(ahead_a[2]));
    if (thread < {{ step * tile_n }}) {
      let block = opened(ahead_b);
      let factor = vec4f({% for part in ("scale", "minimum") %}{{ name }}_{{ part }}(block, 0u), {{ name }}_{{ part }}(block, 4u), {% endfor %});
      stage(thread % {{ step }}, {{ tile_m }} + thread / {{ step }}, centred(block, 0u), centred(block, 4u), factor);
    }
    workgroupBarrier();
    ahead_a = fetch_a(thread, tile, min(done + 1, {{ steps }} - 1));
    ahead_b = fetch_b(thread, tile, min(done + 1, {{ steps }} - 1));
$ for block in range(step)
    {
$ for j in range(thread_n)
      let b{{ j }} = staged({{ block }}, {{ tile_m + j * across }} + own.x);
$ endfor
$ for i in range(thread_m)
      let a{{ i }} = staged({{ block }}, {{ i * down }} + own.y);
      sums{{ i }} = vec4f({% for j in range(thread_n) %}add_block(sums{{ i }}[{{ j }}], a{{ i }}, b{{ j }}), {% endfor %});
$ endfor
    }
$ endfor
    workgroupBarrier();
  }

$ for i in range(thread_m)
$ for j in range(thread_n // halves)
$ set result = "gate(sums%d[%d]) * sums%d[%d]" % (i, j, i, j + thread_n // 2) if halves == 2 else "sums%d[%d]" % (i, j)
  store(0, tile.y * {{ tile_m }} + {{ i * down }} + own.y, tile.x * {{ columns }} + {{ j * across }} + own.x, {{ result }});
$ endfor
$ endfor
}
