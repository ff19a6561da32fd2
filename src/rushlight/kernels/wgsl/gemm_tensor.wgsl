$ from "subgroup_matrices.wgsl" import aliases, load, save
// A {{ tile_m }} x {{ tile_n }} tile of a product on tensor cores, {{ step }} of K at a time. Operands are fetched
// one step ahead and staged as f16, in rows padded by one vec4 so that their columns spread over the banks.
{{ aliases(size) }}
$ set teams_n = threads // lanes // teams_m
$ set down = tile_m // teams_m // size
$ set across = tile_n // teams_n // size
$ set columns = tile_n // halves
$ set width_a = (step if a_along_k else tile_m) // 8
$ set width_b = (step if b_along_k else tile_n) // 8
$ set runs_a = tile_m * step // 8 // threads
$ set runs_b = tile_n * step // (32 if packed else 8) // threads
$ set spill = size * 2 // 4 + 1
var<workgroup> staged_a: array<vec4u, {{ (tile_m if a_along_k else step) * (width_a + 1) }}>;
var<workgroup> staged_b: array<vec4u, {{ (tile_n if b_along_k else step) * (width_b + 1) }}>;
var<workgroup> spilled: array<vec4f, {{ threads // lanes * size * spill }}>;

fn fetch_a(i: i32, batch: i32, tile: vec2i, done: i32) -> vec4u {
$ if a_along_k
  return load_a(batch, tile.y * {{ tile_m }} + i / {{ width_a }}, done * {{ width_a }} + i % {{ width_a }});
$ else
  return load_a(batch, done * {{ step }} + i / {{ width_a }}, tile.y * {{ width_a }} + i % {{ width_a }});
$ endif
}

// A gated tile holds the same columns of both halves.
$ if packed
struct Block { codes: vec4u, scale: f32 }

fn fetch_b(i: i32, batch: i32, tile: vec2i, done: i32) -> Block {
  let half = i / {{ step // 32 * columns }};
  let row = tile.x * {{ columns }} + i / {{ step // 32 }} % {{ columns }};
  let block = done * {{ step // 32 }} + i % {{ step // 32 }};
  let codes = load_codes((half * {{ n }} + min(row, {{ n }} - 1)) * {{ k // 32 }} + min(block, {{ k // 32 - 1 }}));
  return Block(codes, load_scale(half, row, block / {{ blocks_per_scale }}));
}

// A nibble under a half's exponent reads as that nibble plus 1024, or plus 64 from four bits higher.
fn dequantize(word: u32, scale: f16) -> vec4u {
  let low = (vec2u(word, word >> 8u) & vec2u(0x000f000fu)) | vec2u(0x64006400u);
  let high = (vec2u(word, word >> 8u) & vec2u(0x00f000f0u)) | vec2u(0x54005400u);
  return vec4u(
    bitcast<u32>((bitcast<vec2h>(low.x) - 1032.0h) * scale),
    bitcast<u32>((bitcast<vec2h>(high.x) - 72.0h) * scale),
    bitcast<u32>((bitcast<vec2h>(low.y) - 1032.0h) * scale),
    bitcast<u32>((bitcast<vec2h>(high.y) - 72.0h) * scale),
  );
}

fn stage_b(i: i32, block: Block) {
$ for j in range(4)
  staged_b[i / {{ step // 32 }} * {{ width_b + 1 }} + i % {{ step // 32 }} * 4 + {{ j }}] = dequantize(block.codes[{{ j }}], f16(block.scale));
$ endfor
}
$ else
fn fetch_b(i: i32, batch: i32, tile: vec2i, done: i32) -> vec4u {
$ if b_along_k
  let row = i / {{ width_b }};
  return load_b(batch + row / {{ columns }}, tile.x * {{ columns }} + row % {{ columns }}, done * {{ width_b }} + i % {{ width_b }});
$ else
  let run = i % {{ width_b }};
  return load_b(batch + run / {{ columns // 8 }}, done * {{ step }} + i / {{ width_b }}, tile.x * {{ columns // 8 }} + run % {{ columns // 8 }});
$ endif
}

fn stage_b(i: i32, halves: vec4u) {
  staged_b[i / {{ width_b }} * {{ width_b + 1 }} + i % {{ width_b }}] = halves;
}
$ endif

{#- The matrix at a tile's row `row` and the step's column `k`. #}
$ macro operand(side, array, width, along_k, row, k)
$ if along_k
{{ load(side, array, "(%s) * %d + %d" % (row, width + 1, k // 8), width + 1, "row" if side == "Left" else "col") }}
$ else
{{ load(side, array, "%d + (%s) / 8" % (k * (width + 1), row), width + 1, "col" if side == "Left" else "row") }}
$ endif
$ endmacro

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }} % {{ tiles_n }}, group % {{ tiles_m }});
  let batch = group / ({{ tiles_m }} * {{ tiles_n }});
  // Unsigned, so that the driver can see that no matrix is out of bounds.
  let team = u32(thread) / {{ lanes }} % {{ teams_m * teams_n }};
  let top = team / {{ teams_n }} * {{ down * size }};
  let left = team % {{ teams_n }} * {{ across // halves * size }};
$ for i in range(down)
$ for j in range(across)
  var sum{{ i }}_{{ j }} = Result();
$ endfor
$ endfor
$ for r in range(runs_a)
  var ahead_a{{ r }} = fetch_a(thread + {{ r * threads }}, batch, tile, 0);
$ endfor
$ for r in range(runs_b)
  var ahead_b{{ r }} = fetch_b(thread + {{ r * threads }}, batch, tile, 0);
$ endfor

  for (var done = 0; done < {{ steps }}; done++) {
$ for r in range(runs_a)
    staged_a[(thread + {{ r * threads }}) / {{ width_a }} * {{ width_a + 1 }} + thread % {{ width_a }}] = ahead_a{{ r }};
$ endfor
$ for r in range(runs_b)
    stage_b(thread + {{ r * threads }}, ahead_b{{ r }});
$ endfor
    workgroupBarrier();
    let next = min(done + 1, {{ steps }} - 1);
$ for r in range(runs_a)
    ahead_a{{ r }} = fetch_a(thread + {{ r * threads }}, batch, tile, next);
$ endfor
$ for r in range(runs_b)
    ahead_b{{ r }} = fetch_b(thread + {{ r * threads }}, batch, tile, next);
$ endfor
$ for k in range(0, step, size)
    {
$ for i in range(down)
      let a{{ i }} = {{ operand("Left", "staged_a", width_a, a_along_k, "top + %d" % (i * size), k) | trim }};
$ endfor
$ for j in range(across)
      let b{{ j }} = {{ operand("Right", "staged_b", width_b, b_along_k, "left + %d" % (j % halves * columns + j // halves * size), k) | trim }};
$ for i in range(down)
      sum{{ i }}_{{ j }} = subgroupMatrixMultiplyAccumulate(a{{ i }}, b{{ j }}, sum{{ i }}_{{ j }});
$ endfor
$ endfor
    }
$ endfor
    workgroupBarrier();
  }

  // A matrix's elements can be reached only through memory, so the epilogue takes them two matrices at a time.
$ set quads = size * 2 // halves // 4
  let first = team * {{ size * spill }};
$ for i in range(down)
$ for j in range(0, across, 2)
  {{ save("spilled", "first", spill, "sum%d_%d" % (i, j)) }}
  {{ save("spilled", "first + %d" % (size // 4), spill, "sum%d_%d" % (i, j + 1)) }}
  workgroupBarrier();
$ for r in range(0, size * quads, lanes)
  {
    let cell = thread % {{ lanes }} + {{ r }};
    let row = tile.y * {{ tile_m }} + i32(top) + {{ i * size }} + cell / {{ quads }};
    let place = i32(first) + cell / {{ quads }} * {{ spill }} + cell % {{ quads }};
    let factor = {{ "load_factor(row)" if scaled else "1.0" }};
    let y = spilled[place] * factor;
    store(batch, row, (tile.x * {{ columns }} + i32(left) + {{ j // halves * size }}) / 4 + cell % {{ quads }}, {{ "silu4(y) * spilled[place + %d] * factor" % quads if halves == 2 else "y" }});
  }
$ endfor
  workgroupBarrier();
$ endfor
$ endfor
}
