$ include "attention/prepare.wgsl"
$ include "attention/overflow.wgsl"

// For `decode.wgsl`, when it also norms and rotates the token's heads, and writes its key and value to an f16
// cache. No workgroup reads what another writes, since the step has only one token of each sequence.
alias Stored = vec4u;

fn cached_at(slot: i32, key_head: i32, lane: i32) -> i32 { return (slot * {{ key_heads }} + key_head) * {{ lanes }} + lane; }

fn load_k(batch: i32, slot: i32, key_head: i32, lane: i32) -> Stored { return {{ key_cache }}[cached_at(slot, key_head, lane)]; }

fn load_v(batch: i32, slot: i32, key_head: i32, lane: i32) -> Stored { return {{ value_cache }}[cached_at(slot, key_head, lane)]; }

fn as_stored(x: mat2x4f) -> Stored { return vec4u(pack_halves(for_cache(x[0])), pack_halves(for_cache(x[1]))); }

fn append(token: i32, key_head: i32, lane: i32, key: Stored, value: Stored) {
  let at = cached_at(load_slot(token), key_head, lane);
  {{ key_cache }}[at] = key;
  {{ value_cache }}[at] = value;
}

fn stage_heads(sequence: Sequence, first_head: i32, thread: i32) {
$ for first in range(0, (heads + 2) * quads, threads)
  {{ "if (thread + %d < %d) " % (first, (heads + 2) * quads) if not eps }}{
    let i = thread + {{ first }};
    let which = min(i / {{ quads }}, {{ heads + 1 }});
    let key_or_value = {{ key_heads * sharing }} + (which - {{ heads }}) * {{ key_heads }} + first_head / {{ sharing }};
    let x = prepared(0, sequence.first, select(key_or_value, first_head + which, which < {{ heads }}), i % {{ quads }}, thread);
    if (i < {{ (heads + 2) * quads }}) { staged[i] = x; }
$ if eps and not loop.last
    workgroupBarrier();
$ endif
  }
$ endfor
}
