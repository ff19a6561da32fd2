// A {{ tile_m }} x {{ tile_n }} tile of a product, {{ step }} of K at a time, from outer products in registers.
// Both operands are staged with K outermost, in blocks of 4 x 4, and fetched one step ahead.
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

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }} % {{ tiles_n }}, group % {{ tiles_m }});
  let batch = group / ({{ tiles_m }} * {{ tiles_n }});
  let x = thread % {{ across }};
  let y = thread / {{ across }};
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
$ for k in range(step)
    {
$ for j in range(thread_n)
      let b{{ j }} = staged[{{ step * quads_m + k * quads_n + j * across }} + x];
$ endfor
$ for i in range(thread_m)
      let a{{ i }} = staged[{{ k * quads_m + i * down }} + y];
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

$ for i in range(thread_m * 4)
$ for j in range(thread_n // halves)
$ set sum = "sum%d_%d" % (i, j)
  store(
    batch,
    tile.y * {{ tile_m }} + (y + {{ i // 4 * down }}) * 4 + {{ i % 4 }},
    tile.x * {{ quads_n // halves }} + x + {{ j * across }},
    {{ "silu4(%s) * sum%d_%d" % (sum, i, j + thread_n // 2) if halves == 2 else sum }},
  );
$ endfor
$ endfor
}
