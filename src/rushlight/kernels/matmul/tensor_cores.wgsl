$ from "subgroup_matrices.wgsl" import aliases, load, multiply_add, save with context
// A {{ tile_m }} x {{ tile_n }} tile of a product on tensor cores, {{ step }} of K at a time, by {{ subgroups_m }} x {{ subgroups_n }} subgroups.
// Operands are fetched one step ahead and staged as {{ "f32" if floats else "f16" }}, a band for each row or column of subgroups, in
// lines padded by one vec4 so that they spread over the banks.
{{ aliases() }}
$ include "matmul/gate.wgsl"
$ set band_a = tile_m // subgroups_m
$ set band_b = tile_n // subgroups_n
$ set down = band_a // size
$ set across = band_b // size
$ set columns = band_b // halves
$ set width_a = (step if a_along_k else band_a) // 8
$ set width_b = (step if b_along_k else band_b) // 8
{#- A line has `width` runs of 8 elements, each in `vectors` vec4s. #}
$ set vectors, vector = (2, "vec4f") if floats else (1, "vec4u")
$ set line_a = width_a * vectors + 1
$ set line_b = width_b * vectors + 1
$ set runs_a = 0 if matrices else tile_m * step // 8 // threads
$ set runs_b = tile_n * step // (32 if format else 8) // threads
$ set spill = size * 2 // 4 + 1
$ if not matrices
var<workgroup> staged_a: array<array<{{ vector }}, {{ band_a * step // 8 // width_a * line_a }}>, {{ subgroups_m }}>;
$ endif
var<workgroup> staged_b: array<array<{{ vector }}, {{ band_b * step // 8 // width_b * line_b }}>, {{ subgroups_n }}>;
var<workgroup> spilled: array<array<vec4f, {{ size * spill }}>, {{ subgroups_m * subgroups_n }}>;
$ if scaled
var<workgroup> factors: array<f32, {{ tile_m }}>;
$ endif

// Where the i-th piece of a step lies, when a band has `lines` lines of `pieces` each.
struct Place { band: i32, line: i32, piece: i32 }

fn place(i: i32, lines: u32, pieces: u32) -> Place {
  return Place(i32(u32(i) / (lines * pieces)), i32(u32(i) / pieces % lines), i32(u32(i) % pieces));
}

$ macro stage_halves(array, line)
$ if floats
$ for first, second in ("xy", "zw")
  {{ array }}[at.band][at.line * {{ line }} + at.piece * 2 + {{ loop.index0 }}] = vec4f(unpack2x16float(halves.{{ first }}), unpack2x16float(halves.{{ second }}));
$ endfor
$ else
  {{ array }}[at.band][at.line * {{ line }} + at.piece] = halves;
$ endif
$ endmacro

$ if matrices
// The activations' matrix at a row and a column of matrices. Beyond an edge it repeats one.
fn matrix_a(row: i32, column: i32) -> Left {
  let at = min(row, ({{ m }} - 1) / {{ size }}) * {{ k // size }} + min(column, {{ k // size - 1 }});
  return {{ load("Left", matrices ~ "[at]", 0, size // 8) }};
}
$ else
$ set place_a = "place(i, %d, %d)" % (band_a if a_along_k else step, width_a)
fn fetch_a(i: i32, batch: i32, tile: vec2i, done: i32) -> vec4u {
  let at = {{ place_a }};
  let first = tile.y * {{ tile_m }} + at.band * {{ band_a }};
$ if a_along_k
  return load_a(batch, first + at.line, done * {{ width_a }} + at.piece);
$ else
  return load_a(batch, done * {{ step }} + at.line, first / 8 + at.piece);
$ endif
}

fn stage_a(i: i32, halves: vec4u) {
  let at = {{ place_a }};
{{ stage_halves("staged_a", line_a) }}
}
$ endif

// A gated band holds the same columns of both halves.
$ set place_b = "place(i, %d, %d)" % (band_b if b_along_k else step, step // 32 if format else width_b)
$ if format
$ set name = format.name
fn fetch_b(i: i32, batch: i32, tile: vec2i, done: i32) -> Fetched {
  let at = {{ place_b }};
  let row = (tile.x * {{ subgroups_n }} + at.band) * {{ columns }} + at.line % {{ columns }};
  return load_b(at.line / {{ columns }}, row, done * {{ step // 32 }} + at.piece);
}

$ if floats
// The j-th vector of a block, in the order that `halve_rows.wgsl` gives to K.
fn dequantize(block: {{ name }}_block, j: u32) -> vec4f { return {{ name }}_weights(block, j).xzyw; }
$ else
// A quad as two pairs of halves. A code under this exponent reads as itself plus 1024.
fn as_pairs(block: {{ name }}_block, quad: u32) -> vec2u {
  let codes = {{ name }}_codes(block, quad);
  let raised = (vec2u(codes, codes >> 8u) & vec2u(0x00ff00ffu)) | vec2u(0x64006400u);
  let centred = bitcast<vec4h>(raised) - {{ 1024 + format.zero }}.0h;
  return bitcast<vec2u>(centred * f16({{ name }}_scale(block, quad)){{ " - f16(%s_minimum(block, quad))" % name if format.minimum }});
}

fn dequantize(block: {{ name }}_block, j: u32) -> vec4u { return vec4u(as_pairs(block, 2 * j), as_pairs(block, 2 * j + 1)); }
$ endif

fn stage_b(i: i32, fetched: Fetched) {
  let block = opened(fetched);
  let at = {{ place_b }};
$ for j in range(4 * vectors)
  staged_b[at.band][at.line * {{ line_b }} + at.piece * {{ 4 * vectors }} + {{ j }}] = dequantize(block, {{ j }}u);
$ endfor
}
$ else
fn fetch_b(i: i32, batch: i32, tile: vec2i, done: i32) -> vec4u {
  let at = {{ place_b }};
  let first = (tile.x * {{ subgroups_n }} + at.band) * {{ columns }};
$ if b_along_k
  return load_b(batch + at.line / {{ columns }}, first + at.line % {{ columns }}, done * {{ width_b }} + at.piece);
$ else
  return load_b(batch + at.piece / {{ columns // 8 }}, done * {{ step }} + at.line, first / 8 + at.piece % {{ columns // 8 }});
$ endif
}

fn stage_b(i: i32, halves: vec4u) {
  let at = {{ place_b }};
{{ stage_halves("staged_b", line_b) }}
}
$ endif

{#- The matrix at a band's row `row` and the step's column `k`. #}
$ macro operand(side, band, line, along_k, row, k)
$ set offset = row * line + k // 8 * vectors if along_k else k * line + row // 8 * vectors
{{ load(side, band, offset, line, "row" if (side == "Left") == along_k else "col") }}
{%- endmacro %}

$ macro fetch(declare, done)
$ for side, runs in (("a", runs_a), ("b", runs_b))
$ for r in range(runs)
  {{ declare }}ahead_{{ side }}{{ r }} = fetch_{{ side }}(thread + {{ r * threads }}, matrix, tile, first_step + min({{ done }}, {{ steps }} - 1));
$ endfor
$ endfor
$ endmacro

$ set quads = size * 2 // halves // 4
// A quad of results, from the two matrices that a subgroup has spilled. `row` counts within the tile.
fn result(subgroup: i32, at: Place, row: i32) -> vec4f {
  let cell = at.line * {{ spill }} + at.piece;
  let factor = {{ "factors[row]" if scaled else "1.0" }};
  let y = spilled[subgroup][cell] * factor;
  return {{ "gate4(y) * spilled[subgroup][cell + %d] * factor" % quads if halves == 2 else "y" }};
}

fn run(group: i32, thread: i32) {
  let tile = vec2i(group / {{ tiles_m }} % {{ tiles_n }}, group % {{ tiles_m }});
  let batch = group / ({{ tiles_m }} * {{ tiles_n }});
  // When K is split, `batch` counts its parts.
  let matrix = {{ "0" if is_split else "batch" }};
  let first_step = {{ "batch * %d" % steps if is_split else "0" }};
  let subgroup = thread / {{ lanes }};
  let subgroup_m = subgroup / {{ subgroups_n }};
  let subgroup_n = subgroup % {{ subgroups_n }};
  let first_row = tile.y * {{ tile_m }} + subgroup_m * {{ band_a }};
$ for i in range(down)
$ for j in range(across)
  var sum{{ i }}_{{ j }} = Result();
$ endfor
$ for column in range(lookahead if matrices else 0)
  var ahead_a{{ column }}_{{ i }} = matrix_a(first_row / {{ size }} + {{ i }}, first_step * {{ step // size }} + {{ column }});
$ endfor
$ endfor
{{ fetch("var ", "0") }}
$ if scaled
  for (var row = thread; row < {{ tile_m }}; row += {{ threads }}) { factors[row] = load_factor(tile.y * {{ tile_m }} + row); }
$ endif

$ if is_split
  let count = min({{ steps }}, {{ -(-k // step) }} - first_step);
$ endif
  for (var done = 0; done < {{ "count" if is_split else steps }}; done++) {
$ for side, runs in (("a", runs_a), ("b", runs_b))
$ for r in range(runs)
    stage_{{ side }}(thread + {{ r * threads }}, ahead_{{ side }}{{ r }});
$ endfor
$ endfor
    workgroupBarrier();
{{ fetch("  ", "done + 1") }}
$ for column in range(step // size)
    {
$ for i in range(down)
      let a{{ i }} = {{ "ahead_a%d_%d" % (column % lookahead, i) if matrices else operand("Left", "staged_a[subgroup_m]", line_a, a_along_k, i * size, column * size) }};
$ endfor
$ for j in range(across)
      let b{{ j }} = {{ operand("Right", "staged_b[subgroup_n]", line_b, b_along_k, j % halves * columns + j // halves * size, column * size) }};
$ for i in range(down)
      sum{{ i }}_{{ j }} = {{ multiply_add }}(a{{ i }}, b{{ j }}, sum{{ i }}_{{ j }});
$ endfor
$ endfor
$ for i in range(down if matrices else 0)
      ahead_a{{ column % lookahead }}_{{ i }} = matrix_a(first_row / {{ size }} + {{ i }}, (first_step + done) * {{ step // size }} + {{ column + lookahead }});
$ endfor
    }
$ endfor
    workgroupBarrier();
  }

  // A matrix's elements can be reached only through memory, so the epilogue takes them two matrices at a time.
  for (var pair = 0; pair < {{ down * across // 2 }}; pair++) {
    switch pair {
$ for i in range(down)
$ for j in range(0, across, 2)
      {{ "case %d" % (i * across // 2 + j // 2) if i or j else "default" }} {
        {{ save("spilled[subgroup]", 0, spill, "sum%d_%d" % (i, j)) }}
        {{ save("spilled[subgroup]", size // 4, spill, "sum%d_%d" % (i, j + 1)) }}
      }
$ endfor
$ endfor
    }
    workgroupBarrier();
    let row = first_row + pair / {{ across // 2 }} * {{ size }};
    let quad = (tile.x * {{ subgroups_n }} + subgroup_n) * {{ columns // 4 }} + pair % {{ across // 2 }} * {{ quads }};
    let own_row = row - tile.y * {{ tile_m }};
$ if has_inside and size * quads >= lanes
    // Without a check before each store, the epilogue's loads need not wait for one another.
    if (row + {{ size }} <= {{ m }} && (quad + {{ quads }}) * 4 <= {{ n }}) {
$ for r in range(0, size * quads, lanes)
      let at{{ r }} = place(thread % {{ lanes }} + {{ r }}, {{ size }}, {{ quads }});
      store_within(batch, row + at{{ r }}.line, quad + at{{ r }}.piece, result(subgroup, at{{ r }}, own_row + at{{ r }}.line));
$ endfor
    } else
$ endif
    {
      for (var i = thread % {{ lanes }}; i < {{ size * quads }}; i += {{ lanes }}) {
        let at = place(i, {{ size }}, {{ quads }});
        store(batch, row + at.line, quad + at.piece, result(subgroup, at, own_row + at.line));
      }
    }
    workgroupBarrier();
  }
}
