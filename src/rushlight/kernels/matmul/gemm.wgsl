$ include "matmul/gate.wgsl"

// A {{ tile_m }} x {{ tile_n }} tile of a product, {{ step }} of K at a time, from outer products in registers.
// Both operands are staged with K outermost, in blocks of 4 x 4, and fetched one step ahead.
// {{ slices }} team(s) of threads each take a slice of every step, and add their sums at the end.
$ set team_size = threads // slices
$ set quads_m = tile_m // 4
$ set quads_n = tile_n // 4
$ set across = quads_n // thread_n
$ set down = quads_m // thread_m
$ set blocks_a = quads_m * step // 4
$ set blocks_b = quads_n * step // 4
$ set rounds = (blocks_a + blocks_b + threads - 1) // threads
var<workgroup> staged: array<vec4f, {{ step * (quads_m + quads_n) }}>;

{#- A block's place: threads go along whichever axis is contiguous in memory. #}
$ macro place(block, quads, along_k)
$ if along_k
  let quad = {{ block }} / {{ step // 4 }};
  let k = {{ block }} % {{ step // 4 }};
$ else
  let quad = {{ block }} % {{ quads }};
  let k = {{ block }} / {{ quads }};
$ endif
$ endmacro

{#- Four values of k, each for four rows. #}
$ macro load_block(reader, along_k)
$ if along_k
  return transpose(mat4x4f({% for i in range(4) %}{{ reader }}(plane, row * 4 + {{ i }}, first_k + k), {% endfor %}));
$ else
  return mat4x4f({% for i in range(4) %}{{ reader }}(plane, (first_k + k) * 4 + {{ i }}, row), {% endfor %});
$ endif
$ endmacro

fn fetch(block: i32, batch: i32, tile: vec2i, first_k: i32) -> mat4x4f {
  if (block < {{ blocks_a }}) {
{{ place("block", quads_m, a_along_k) }}
    let plane = batch;
    let row = tile.y * {{ quads_m }} + quad;
{{ load_block("load_a", a_along_k) }}
  }
{{ place("(min(block, %d) - %d)" % (blocks_a + blocks_b - 1, blocks_a), quads_n, b_along_k) }}
  // A gated tile holds the same columns of both halves.
  let plane = batch + quad / {{ quads_n // halves }};
  let row = tile.x * {{ quads_n // halves }} + quad % {{ quads_n // halves }};
{{ load_block("load_b", b_along_k) }}
}

fn stage(block: i32, values: mat4x4f) {
  if (block < {{ blocks_a }}) {
{{ place("block", quads_m, a_along_k) }}
$ for i in range(4)
    staged[(k * 4 + {{ i }}) * {{ quads_m }} + quad] = values[{{ i }}];
$ endfor
  } else if (block < {{ blocks_a + blocks_b }}) {
{{ place("(block - %d)" % blocks_a, quads_n, b_along_k) }}
$ for i in range(4)
    staged[{{ step * quads_m }} + (k * 4 + {{ i }}) * {{ quads_n }} + quad] = values[{{ i }}];
$ endfor
  }
}

fn total(place: i32) -> vec4f {
  return staged[place]{% for slice in range(1, slices) %} + staged[place + {{ slice * team_size }}]{% endfor %};
}

// Stores what a team's `member` summed for its row `i` and its quad `j`.
fn finish(batch: i32, tile: vec2i, member: i32, i: i32, j: i32, sum: vec4f, up: vec4f) {
  let row = tile.y * {{ tile_m }} + (member / {{ across }} + i / 4 * {{ down }}) * 4 + i % 4;
  let quad = tile.x * {{ quads_n // halves }} + member % {{ across }} + j * {{ across }};
  store(batch, row, quad, {{ "gate4(sum) * up" if halves == 2 else "sum" }});
}

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }} % {{ tiles_n }}, group % {{ tiles_m }});
  let batch = group / ({{ tiles_m }} * {{ tiles_n }});
  let x = thread % {{ across }};
  let y = thread / {{ across }} % {{ down }};
  let slice = thread / {{ team_size }} * {{ step // slices }};
$ for i in range(thread_m * 4)
$ for j in range(thread_n)
  var sum{{ i }}_{{ j }} = vec4f();
$ endfor
$ endfor
$ for r in range(rounds)
  var ahead{{ r }} = fetch(thread + {{ r * threads }}, batch, tile, 0);
$ endfor

  for (var done = 0; done < {{ steps }}; done++) {
$ for r in range(rounds)
    stage(thread + {{ r * threads }}, ahead{{ r }});
$ endfor
    workgroupBarrier();
$ for r in range(rounds)
    ahead{{ r }} = fetch(thread + {{ r * threads }}, batch, tile, min(done + 1, {{ steps }} - 1) * {{ step // 4 }});
$ endfor
$ for k in range(step // slices)
    {
$ for j in range(thread_n)
      let b{{ j }} = staged[{{ step * quads_m + k * quads_n + j * across }} + slice * {{ quads_n }} + x];
$ endfor
$ for i in range(thread_m)
      let a{{ i }} = staged[{{ k * quads_m + i * down }} + slice * {{ quads_m }} + y];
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
    let member = thread % {{ team_size }};
    let place = (cell / {{ count }} * {{ at_once }} + cell % {{ count }}) * {{ threads }} + member;
    let up = {{ "total(place + %d)" % (thread_n // 2 * at_once * threads) if halves == 2 else "vec4f()" }};
    finish(batch, tile, member, {{ first }} + cell % {{ count }}, cell / {{ count }}, total(place), up);
  }
  workgroupBarrier();
$ endfor
$ endif
}
