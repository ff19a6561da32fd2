$ from "lanes.wgsl" import grid_place
$ include "matmul/gate.wgsl"

// A {{ tile_m }} x {{ tile_n }} tile of a product, {{ step }} of K at a time, from outer products in registers.
// Both operands are fetched one step ahead, and staged with K outermost, in squares of 4 x 4.
// {{ slices }} team(s) of threads each take a slice of every step, and add their sums at the end.
$ set team_size = threads // slices
$ set quads_m = tile_m // 4
$ set quads_n = tile_n // 4
$ set across = quads_n // thread_n
$ set down = quads_m // thread_m
$ set squares_a = quads_m * step // 4
$ set squares_b = 0 if format else quads_n * step // 4
$ set rounds = (squares_a + squares_b + threads - 1) // threads
$ set start_b = step * quads_m
var<workgroup> staged: array<vec4f, {{ step * (quads_m + quads_n) }}>;

// Threads that stage neighbouring squares along K would all write to the same banks of workgroup memory. So a quad's
// place is XORed with bits of its k, which moves it only within its group of 8.
$ set ways = [step // 4, 8] | min
fn swizzled(quad: i32, k: i32) -> i32 { return quad ^ i32(u32(k) / 4 % {{ ways }} * {{ 8 // ways }}); }

{#- Reads quad `own + offset` at the slice's `k`, from the operand staged at `start`. Whole groups of 8 in `offset`
    are not affected by the swizzle, so they join the constant part of the index. #}
$ macro staged_quad(start, quads, k, own, offset)
{{- "staged[%d + slice * %d + swizzled(%s + %d, slice + %d)]" % (start + k * quads + offset // 8 * 8, quads, own, offset % 8, k) -}}
$ endmacro

{#- A square's place: threads go along whichever axis is contiguous in memory. #}
$ macro place(square, quads, along_k)
$ if along_k
  let quad = {{ square }} / {{ step // 4 }};
  let k = {{ square }} % {{ step // 4 }};
$ else
  let quad = {{ square }} % {{ quads }};
  let k = {{ square }} / {{ quads }};
$ endif
$ endmacro

{#- Four values of k, each for four rows. #}
$ macro load_square(reader, plane, quad, along_k)
$ if along_k
  return transpose(mat4x4f({% for i in range(4) %}{{ reader }}({{ plane }}, {{ quad }} * 4 + {{ i }}, first_k + k), {% endfor %}));
$ else
  return mat4x4f({% for i in range(4) %}{{ reader }}({{ plane }}, (first_k + k) * 4 + {{ i }}, {{ quad }}), {% endfor %});
$ endif
$ endmacro

// Where a quad of the tile's columns lies in b: its matrix, and its quad of rows in that matrix.
// A gated tile holds the same columns of both halves.
fn locate_b(batch: i32, tile: vec2i, quad: i32) -> vec2i {
  return vec2i(batch + quad / {{ quads_n // halves }}, tile.x * {{ quads_n // halves }} + quad % {{ quads_n // halves }});
}

fn fetch(square: i32, batch: i32, tile: vec2i, first_k: i32) -> mat4x4f {
$ if squares_b
  if (square >= {{ squares_a }}) {
{{ place("(min(square, %d) - %d)" % (squares_a + squares_b - 1, squares_a), quads_n, b_along_k) }}
    let at = locate_b(batch, tile, quad);
{{ load_square("load_b", "at.x", "at.y", b_along_k) }}
  }
$ endif
{{ place("min(square, %d)" % (squares_a - 1), quads_m, a_along_k) }}
{{ load_square("load_a", "batch", "(tile.y * %d + quad)" % quads_m, a_along_k) }}
}

fn stage(square: i32, values: mat4x4f) {
  if (square < {{ squares_a }}) {
{{ place("square", quads_m, a_along_k) }}
$ for i in range(4)
    staged[(k * 4 + {{ i }}) * {{ quads_m }} + swizzled(quad, k * 4)] = values[{{ i }}];
$ endfor
  } else if (square < {{ squares_a + squares_b }}) {
{{ place("(square - %d)" % squares_a, quads_n, b_along_k) }}
$ for i in range(4)
    staged[{{ start_b }} + (k * 4 + {{ i }}) * {{ quads_n }} + swizzled(quad, k * 4)] = values[{{ i }}];
$ endfor
  }
}

$ if format
// Each thread fetches one block of quantised weights, and decodes it only when it stages it, so that nothing waits
// for the load. A block is part of one row, so each vec4 staged here holds four values of k, with no swizzle.
// `run` transposes each square as it reads it.
$ set blocks = tile_n * step // 32
fn fetch_block(thread: i32, batch: i32, tile: vec2i, done: i32) -> Fetched {
  let at = locate_b(batch, tile, thread % {{ quads_n }});
  return load_b(at.x, at.y * 4 + thread / {{ quads_n }} % 4, done * {{ step // 32 }} + thread / {{ tile_n }} % {{ step // 32 }});
}

fn stage_block(thread: i32, fetched: Fetched) {
  if (thread >= {{ blocks }}) { return; }
  let first = {{ start_b }} + thread / {{ tile_n }} * {{ 8 * tile_n }} + thread % {{ tile_n }};
$ for quad in range(0, 8, 2)
  {
    let u = {{ format.name }}_weights(opened(fetched), {{ quad }}u);
    let v = {{ format.name }}_weights(opened(fetched), {{ quad + 1 }}u);
    staged[first + {{ quad * tile_n }}] = {{ "vec4f(u.x, v.x, u.y, v.y)" if format.evens_first else "u" }};
    staged[first + {{ (quad + 1) * tile_n }}] = {{ "vec4f(u.z, v.z, u.w, v.w)" if format.evens_first else "v" }};
  }
$ endfor
}
$ endif

fn total(place: i32) -> vec4f {
  return staged[place]{% for slice in range(1, slices) %} + staged[place + {{ slice * team_size }}]{% endfor %};
}

// Stores what a team's `member` summed for its row `i` and its quad `j`.
fn finish(batch: i32, tile: vec2i, member: i32, i: i32, j: i32, sum: vec4f, up: vec4f) {
  let own = {{ grid_place("member", across) }};
  let row = tile.y * {{ tile_m }} + (own.y + i / 4 * {{ down }}) * 4 + i % 4;
  let quad = tile.x * {{ quads_n // halves }} + own.x + j * {{ across }};
  store(batch, row, quad, {{ "gate4(sum) * up" if halves == 2 else "sum" }});
}

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }} % {{ tiles_n }}, group % {{ tiles_m }});
  let batch = group / ({{ tiles_m }} * {{ tiles_n }});
  let member = thread % {{ team_size }};
  let own = {{ grid_place("member", across) }};
  let slice = {{ "thread / %d * %d" % (team_size, step // slices) if slices > 1 else 0 }};
$ for i in range(thread_m * 4)
$ for j in range(thread_n)
  var sum{{ i }}_{{ j }} = vec4f();
$ endfor
$ endfor
$ for r in range(rounds)
  var ahead{{ r }} = fetch(thread + {{ r * threads }}, batch, tile, 0);
$ endfor
$ if format
  var block = fetch_block(thread, batch, tile, 0);
$ endif

  for (var done = 0; done < {{ steps }}; done++) {
$ for r in range(rounds)
    stage(thread + {{ r * threads }}, ahead{{ r }});
$ endfor
$ if format
    stage_block(thread, block);
$ endif
    workgroupBarrier();
    let next = min(done + 1, {{ steps }} - 1);
$ for r in range(rounds)
    ahead{{ r }} = fetch(thread + {{ r * threads }}, batch, tile, next * {{ step // 4 }});
$ endfor
$ if format
    block = fetch_block(thread, batch, tile, next);
$ endif
$ for k in range(step // slices)
$ for j in range(thread_n if format and k % 4 == 0 else 0)
    let square{{ k // 4 }}_{{ j }} = transpose(mat4x4f({% for row in range(k, k + 4) %}staged[{{ start_b + row * quads_n + j * across }} + slice * {{ quads_n }} + own.x], {% endfor %}));
$ endfor
    {
$ for j in range(thread_n)
      let b{{ j }} = {{ "square%d_%d[%d]" % (k // 4, j, k % 4) if format else staged_quad(start_b, quads_n, k, "own.x", j * across) }};
$ endfor
$ for i in range(thread_m)
      let a{{ i }} = {{ staged_quad(0, quads_m, k, "own.y", i * down) }};
$ for row in range(4)
$ for j in range(thread_n)
      sum{{ i * 4 + row }}_{{ j }} = fma(vec4f(a{{ i }}[{{ row }}]), b{{ j }}, sum{{ i * 4 + row }}_{{ j }});
$ endfor
$ endfor
$ endfor
    }
$ endfor
    workgroupBarrier();
  }

$ if slices == 1
$ for i in range(thread_m * 4)
$ for j in range(thread_n // halves)
  finish(batch, tile, thread, {{ i }}, {{ j }}, sum{{ i }}_{{ j }}, sum{{ i }}_{{ j + thread_n // 2 if halves == 2 else j }});
$ endfor
$ endfor
$ else
$ set at_once = [step * (quads_m + quads_n) // (threads * thread_n), thread_m * 4] | min
$ for first in range(0, thread_m * 4, at_once)
$ set count = [at_once, thread_m * 4 - first] | min
$ for i in range(count)
$ for j in range(thread_n)
  staged[{{ (j * at_once + i) * threads }} + thread] = sum{{ first + i }}_{{ j }};
$ endfor
$ endfor
  workgroupBarrier();
  for (var cell = thread / {{ team_size }}; cell < {{ count * thread_n // halves }}; cell += {{ slices }}) {
    let place = (cell / {{ count }} * {{ at_once }} + cell % {{ count }}) * {{ threads }} + member;
    let up = {{ "total(place + %d)" % (thread_n // 2 * at_once * threads) if halves == 2 else "vec4f()" }};
    finish(batch, tile, member, {{ first }} + cell % {{ count }}, cell / {{ count }}, total(place), up);
  }
  workgroupBarrier();
$ endfor
$ endif
}
