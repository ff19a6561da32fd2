$ from "attention/masks.wgsl" import masked with context
$ set merges = false
$ include "attention/sequences.wgsl"
$ include "attention/softmax.wgsl"
$ include "attention/decode_append.wgsl" if appends else "attention/decode_cached.wgsl"

// One token's attention for {{ heads }} head(s) that share a key head. A team of {{ lanes }} lanes takes {{ unroll }} keys at a time
// through an online softmax, with 8 channels to a lane. The teams' sums are joined at the end.
$ set teams = threads // lanes
$ set stride = teams * unroll
$ set count = heads * unroll
alias Scores = array<f32, {{ count }}>;  // By head, then by key.
alias Slots = array<i32, {{ unroll }}>;
struct Fetched { keys: array<Stored, {{ unroll }}>, values: array<Stored, {{ unroll }}> }
struct Softmax { sum: mat2x4f, largest: f32, total: f32 }

// The queries, and then any new key and value.
var<workgroup> staged: array<vec4f, {{ (heads + 2) * lanes * 2 }}>;
var<workgroup> sums: array<vec4f, {{ [heads * threads * 2, 0 if shuffles else (count * threads + teams * count) // 4] | max }}>;
var<workgroup> totals: array<f32, {{ heads * teams }}>;
var<workgroup> peaks: array<atomic<i32>, {{ heads }}>;

fn staged_run(head: i32, lane: i32) -> mat2x4f {
  return mat2x4f(staged[(head * {{ lanes }} + lane) * 2], staged[(head * {{ lanes }} + lane) * 2 + 1]);
}

fn widen(stored: Stored) -> mat2x4f {
$ if halves
  return mat2x4f(vec4f(unpack2x16float(stored.x), unpack2x16float(stored.y)), vec4f(unpack2x16float(stored.z), unpack2x16float(stored.w)));
$ else
  return mat2x4f(stored[0], stored[1]);
$ endif
}

fn dot8(a: mat2x4f, b: mat2x4f) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }

// Every lane gets its team's totals.
fn across_team(given: Scores, thread: i32) -> Scores {
  var scores = given;
$ if shuffles
$ for level in range(lanes.bit_length() - 1)
$ for i in range(count)
  scores[{{ i }}] += subgroupShuffleXor(scores[{{ i }}], {{ 2 ** level }}u);
$ endfor
$ endfor
$ else
  let team = thread / {{ lanes }};
$ for i in range(0, count, 4)
  sums[{{ i // 4 * threads }} + thread] = vec4f({% for j in range(4) %}scores[{{ i + j }}], {% endfor %});
$ endfor
  workgroupBarrier();
  for (var quad = thread % {{ lanes }}; quad < {{ count // 4 }}; quad += {{ lanes }}) {
    let first = quad * {{ threads }} + team * {{ lanes }};
    sums[{{ count // 4 * threads }} + team * {{ count // 4 }} + quad] = sums[first]{% for lane in range(1, lanes) %} + sums[first + {{ lane }}]{% endfor %};
  }
  workgroupBarrier();
$ for i in range(count)
  scores[{{ i }}] = sums[{{ count // 4 * threads + i // 4 }} + team * {{ count // 4 }}][{{ i % 4 }}];
$ endfor
$ endif
  return scores;
}

fn slots_from(sequence: Sequence, key: i32, stop: i32) -> Slots {
  return array({% for u in range(unroll) %}slot_before(sequence, key + {{ u * teams }}, stop), {% endfor %});
}

fn fetch(sequence: Sequence, slots: Slots, key_head: i32, lane: i32) -> Fetched {
  return Fetched(
$ for name in "kv"
    array<Stored, {{ unroll }}>({% for u in range(unroll) %}load_{{ name }}(sequence.batch, slots[{{ u }}], key_head, lane), {% endfor %}),
$ endfor
  );
}

// Orders finite floats as integers, and is its own inverse.
fn ordered(bits: i32) -> i32 { return bits ^ ((bits >> 31u) & 0x7fffffff); }

fn peak_of(head: i32) -> f32 { return bitcast<f32>(ordered(atomicLoad(&peaks[head]))); }

fn run(group: i32, thread: i32) {
  let first_head = group % {{ key_heads * sharing // heads }} * {{ heads }};
  let key_head = first_head / {{ sharing }};
  let job = group / {{ key_heads * sharing // heads }};
  let lane = i32(u32(thread) % {{ lanes }});
  let team = i32(u32(thread) / {{ lanes }});
$ if splits is defined
  // Each split takes every so many strides of keys, and `merge.wgsl` joins them.
  let token = job / {{ splits }};
  let split = job % {{ splits }};
  let step = {{ splits }} * {{ stride }};
$ else
  let token = job;
  const split = 0;
  const step = {{ stride }};
$ endif
  let sequence = token_at(token);
  let start = start_of_keys(sequence, 0) + split * {{ stride }};
  let stop = end_of_keys(sequence, 0){{ " - 1" if appends }};

  var next_slots = slots_from(sequence, start + step + team, stop);
  var ahead = fetch(sequence, slots_from(sequence, start + team, stop), key_head, lane);
  if (thread < {{ heads }}) { atomicStore(&peaks[thread], ordered(bitcast<i32>(LOWEST))); }
  stage_heads(sequence, first_head, thread);
  workgroupBarrier();
$ for h in range(heads)
  let q{{ h }} = staged_run({{ h }}, lane) * {{ scale }};
  var softmax{{ h }} = Softmax(mat2x4f(), LOWEST, 0.0);
$ endfor
$ if appends
  if (split == 0) {
    let key = as_stored(staged_run({{ heads }}, lane));
    let value = as_stored(staged_run({{ heads + 1 }}, lane));
    var own = array<f32, {{ count }}>();
$ for h in range(heads)
    own[{{ h }}] = dot8(q{{ h }}, widen(key));
$ endfor
    own = across_team(own, thread);
    if (team == 0) {
      if (first_head % {{ sharing }} == 0) { append(token, key_head, lane, key, value); }
$ for h in range(heads)
      let score{{ h }} = capped(own[{{ h }}]);
      softmax{{ h }} = Softmax(widen(value), to_finite(score{{ h }}), select(nan(), 1.0, is_finite(score{{ h }})));
$ endfor
    }
  }
$ endif

  for (var first = start; first < stop; first += step) {
    let fetched = ahead;
    if (first + step < stop) {
      ahead = fetch(sequence, next_slots, key_head, lane);
      next_slots = slots_from(sequence, first + 2 * step + team, stop);
    }
    var scores = array<f32, {{ count }}>();
$ for u in range(unroll)
    let k{{ u }} = widen(fetched.keys[{{ u }}]);
$ for h in range(heads)
    scores[{{ h * unroll + u }}] = dot8(q{{ h }}, k{{ u }});
$ endfor
$ endfor
    scores = across_team(scores, thread);
$ for u in range(unroll)
    let key{{ u }} = first + team + {{ u * teams }};
    let v{{ u }} = widen(fetched.values[{{ u }}]);
$ endfor
$ for h in range(heads)
    {
      var largest = softmax{{ h }}.largest;
$ for u in range(unroll)
      let score{{ u }} = {{ masked("capped(scores[%d])" % (h * unroll + u), "sequence.batch, first_head + %d, sequence.first, key%d" % (h, u)) }};
      largest = max(largest, select(LOWEST, score{{ u }}, key{{ u }} < stop));
$ endfor
      let fade = exp(softmax{{ h }}.largest - largest);
      softmax{{ h }} = Softmax(softmax{{ h }}.sum * fade, largest, softmax{{ h }}.total * fade);
$ for u in range(unroll)
      let weight{{ u }} = select(0.0, float_exp(score{{ u }} - largest), key{{ u }} < stop);
      softmax{{ h }}.sum += v{{ u }} * weight{{ u }};
      softmax{{ h }}.total += weight{{ u }};
$ endfor
    }
$ endfor
  }

$ for h in range(heads)
  if (lane == 0) { atomicMax(&peaks[{{ h }}], ordered(bitcast<i32>(to_finite(softmax{{ h }}.largest)))); }
$ endfor
  workgroupBarrier();
$ for h in range(heads)
  let fade{{ h }} = exp(softmax{{ h }}.largest - peak_of({{ h }}));
$ for half in range(2)
  sums[{{ (h * 2 + half) * threads }} + thread] = softmax{{ h }}.sum[{{ half }}] * fade{{ h }};
$ endfor
  if (lane == 0) { totals[{{ h * teams }} + team] = softmax{{ h }}.total * fade{{ h }}; }
$ endfor
  workgroupBarrier();

$ set folded = 8 if teams > 16 else teams
$ if folded < teams
  for (var i = thread; i < {{ heads * 2 * folded * lanes }}; i += {{ threads }}) {
    let first = i / {{ folded * lanes }} * {{ threads }} + i % {{ folded * lanes }};
    sums[first] = {% for t in range(0, teams, folded) %}{{ " + " if t }}sums[first + {{ t * lanes }}]{% endfor %};
    if (i < {{ heads * folded }}) {
      let first = i / {{ folded }} * {{ teams }} + i % {{ folded }};
      totals[first] = {% for t in range(0, teams, folded) %}{{ " + " if t }}totals[first + {{ t }}]{% endfor %};
    }
  }
  workgroupBarrier();
$ endif
  for (var i = thread; i < {{ heads * value_quads }}; i += {{ threads }}) {
    let head = i / {{ value_quads }};
    let quad = i % {{ value_quads }};
    var sum = vec4f();
    var total = 0.0;
$ for t in range(folded)
    sum += sums[(head * 2 + quad % 2) * {{ threads }} + {{ t * lanes }} + quad / 2];
    total += totals[head * {{ teams }} + {{ t }}];
$ endfor
$ if splits is defined
    store_part(job, first_head + head, quad, sum);
    if (quad == 0) { store_part(job, first_head + head, {{ value_quads }}, vec4f(peak_of(head), total, 0.0, 0.0)); }
$ else
    store(sequence.batch, sequence.first, first_head + head, quad, sum * reciprocal(total, peak_of(head), first_head + head));
$ endif
  }
}
