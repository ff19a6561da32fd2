$ include "recurrent/segments.wgsl"

// The factor that brings a vector to unit length, from the sum of its squares.
fn to_unit(squares: f32) -> f32 { return float_rsqrt(squares + {{ unit_eps }}); }

$ if snapshots is defined
// A head's state has a row for each channel of a key. A block is four rows by four columns of it, held so that
// `block * k` sums its rows, each weighed by a channel of k.
alias Block = mat4x4f;

fn outer(k: vec4f, v: vec4f) -> Block { return Block(v * k.x, v * k.y, v * k.z, v * k.w); }

fn block_at(snapshot: i32, head: i32, key_quad: i32, value_quad: i32) -> i32 {
  return ((snapshot * {{ heads }} + head) * {{ key_quads }} + key_quad) * {{ 4 * value_quads }} + value_quad;
}

fn read_block(snapshot: i32, head: i32, key_quad: i32, value_quad: i32) -> Block {
  if (snapshot < 0) { return Block(); }
  let at = block_at(snapshot, head, key_quad, value_quad);
  return Block({% for row in range(4) %}{{ snapshots }}[at + {{ row * value_quads }}], {% endfor %});
}

fn write_block(snapshot: i32, head: i32, key_quad: i32, value_quad: i32, block: Block) {
  let at = block_at(snapshot, head, key_quad, value_quad);
$ for row in range(4)
  {{ snapshots }}[at + {{ row * value_quads }}] = block[{{ row }}];
$ endfor
}

// What some rows of the state add to one token's sums. `products` is k.k, q.q and q.k.
struct Sums { for_key: vec4f, for_query: vec4f, products: vec3f }

fn sums_of(block: Block, q: vec4f, k: vec4f) -> Sums {
  return Sums(block * k, block * q, vec3f(dot(k, k), dot(q, q), dot(q, k)));
}

fn joined(a: Sums, b: Sums) -> Sums {
  return Sums(a.for_key + b.for_key, a.for_query + b.for_query, a.products + b.products);
}

// The state becomes `state * decay + outer(k, change)`. Both follow from the old state, so it is read once.
struct Outcome { change: vec4f, answer: vec4f }

fn outcome_of(sums: Sums, v: vec4f, decay: f32, rate: f32) -> Outcome {
  let key_scale = to_unit(sums.products.x);
  let change = (v - sums.for_key * (decay * key_scale)) * (rate * key_scale);
  let answer = sums.for_query * decay + change * sums.products.z;
  return Outcome(change, answer * (to_unit(sums.products.y) * {{ scale }}));
}
$ endif
