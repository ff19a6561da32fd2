// Stages 0 and 1 count tokens for top-k, 2 and 3 weigh them for top-p, and 4 draws among those that are
// left. Every workgroup begins by reading the last stage's histogram, and so all come to the same cut.
$ set draws = stage == histograms
$ set previous = (stage - 1) * tally_words
$ set own = stage * tally_words
$ if draws
$ include "sampling/common.wgsl"
$ endif

const BINS = {{ bins }}u;
const LAST_KEY = BINS * BINS - 1u;
// Keys span at most this many nats. A token further down has no chance to speak of.
const REACH = 32.0;

struct Cut {
  last_key: u32,
  coarse_bin: u32,  // Where the cut under way falls,
  wanted: u32,      // and how much of that bin it keeps.
}

fn cuts_by_count(row: i32) -> bool { return top_k(row) > 0.0 && top_k(row) < {{ count }}.0; }

fn cuts_by_weight(row: i32) -> bool { return top_p(row) < 1.0; }

$ if stage > 0
var<workgroup> tally: array<u32, BINS>;
var<workgroup> subtotals: array<u32, 32>;

// Fetches the last stage's histogram, and gives its total.
fn fetch_tally(row: i32, thread: i32) -> u32 {
  for (var i = thread; i < {{ bins }}; i += {{ threads }}) { tally[i] = atomicLoad(&{{ tallies }}[row * {{ histograms * tally_words }} + {{ previous }} + i]); }
  workgroupBarrier();
  for (var line = thread; line < 32; line += {{ threads }}) {
    var subtotal = 0u;
    for (var i = 0; i < 32; i++) { subtotal += tally[line * 32 + ((line + i) & 31)]; }
    subtotals[line] = subtotal;
  }
  workgroupBarrier();
  var total = 0u;
  for (var line = 0; line < 32; line++) { total += subtotals[line]; }
  return total;
}

// The first bin by which the histogram holds `wanted`, or else the last; and how much that bin must give.
fn find_bin(wanted: u32) -> vec2u {
  var found = vec2u(0u, wanted);
$ for cells in ("subtotals[i]", "tally[first + i]")
  {
    let first = found.x * 32u;
    let needed = found.y;
    var held = 0u;
    found.x = first;
    for (var i = 0u; i < 31u; i++) {
      held += {{ cells }};
      found = select(found, vec2u(first + i + 1u, needed - held), held < needed);
    }
  }
$ endfor
  return found;
}
$ endif

fn advance_cut(row: i32, thread: i32) -> Cut {
  var cut = Cut(LAST_KEY, 0u, 0u);
$ if stage > 0
  cut = Cut({% for word in range(3) %}atomicLoad(&{{ tallies }}[row * {{ histograms * tally_words }} + {{ previous + bins + word }}]), {% endfor %});
  if ({{ "cuts_by_count" if stage <= 2 else "cuts_by_weight" }}(row)) {
    let total = fetch_tally(row, thread);
$ if stage % 2
    let found = find_bin({{ "u32(top_k(row))" if stage == 1 else "clamp(u32(ceil(top_p(row) * f32(total))), 1u, total)" }});
    cut = Cut(cut.last_key, found.x, found.y);
$ else
    cut.last_key = min(cut.last_key, cut.coarse_bin * BINS + find_bin(cut.wanted).x);
$ endif
  }
$ endif
  return cut;
}

fn key_of(row: i32, drop: f32, survey: vec4f) -> u32 {
  let span = clamp(survey.x - survey.z, 1e-20, REACH * temperature(row));
  return u32(min(drop, span) * (f32(LAST_KEY) / span));
}

$ if draws
fn scramble(given: u32) -> u32 {
  var bits = (given ^ (given >> 16u)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16u);
}

fn noise_keys(row: i32) -> vec2u {
  let seeds = vec2u(scramble(u32(first_seed(row))), scramble(u32(second_seed(row))));
  let counters = seeds.yx ^ (u32(position(row)) + vec2u(0u, 0x80000000u));
  return vec2u(scramble(seeds.x + scramble(counters.x)), scramble(seeds.y + scramble(counters.y)));
}

fn gumbel(place: i32, keys: vec2u) -> f32 {
  let bits = scramble(scramble(u32(place) + keys.x) ^ keys.y);
  let u = min((f32(bits) + 0.5) / 4294967296.0, 0.99999994);
  // The winner's u is tiny, where a GPU's log(1 - u) is mostly rounding error.
  let wait = select(-log(1.0 - u), u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25))), u < 0.03);
  return -log(wait);
}

fn run(group: i32, thread: i32) {
  let row = group / {{ pieces }};
  let piece = group % {{ pieces }};
  let cut = advance_cut(row, thread);
  let survey = load_survey(row, 0, 0);
  let keys = noise_keys(row);
  var leader = no_leader();
  for (var i = piece * {{ piece }} + thread; i < min((piece + 1) * {{ piece }}, {{ count }}); i += {{ threads }}) {
    let drop = survey.x - load_score(row, i);
    let nats = min(drop / temperature(row), 80.0);
    if (names_a_token(survey) && key_of(row, drop, survey) <= cut.last_key && exp(-nats) >= min_p(row)) {
      leader = combine(leader, leader_of(noise(row) * gumbel(i, keys) - nats, i));
    }
  }
  leader = across_workgroup(leader, thread);
  if (thread == 0) { store_leader(row, piece, 0, leader); }
}
$ else
var<workgroup> histogram: array<atomic<u32>, BINS>;

fn run(group: i32, thread: i32) {
  let row = group / {{ pieces }};
  let piece = group % {{ pieces }};
  let cut = advance_cut(row, thread);
  if (piece == 0 && thread == 0) {
$ for field in ("last_key", "coarse_bin", "wanted")
    atomicStore(&{{ tallies }}[row * {{ histograms * tally_words }} + {{ own + bins + loop.index0 }}], cut.{{ field }});
$ endfor
  }
  if (!{{ "cuts_by_count" if stage < 2 else "cuts_by_weight" }}(row)) { return; }
  for (var i = thread; i < {{ bins }}; i += {{ threads }}) { atomicStore(&histogram[i], 0u); }
  workgroupBarrier();
  let survey = load_survey(row, 0, 0);
  for (var i = piece * {{ piece }} + thread; i < min((piece + 1) * {{ piece }}, {{ count }}); i += {{ threads }}) {
    let drop = survey.x - load_score(row, i);
    let key = key_of(row, drop, survey);
    // Probabilities count in units of 2^-31. What is beyond reach would only crowd the last bin.
    let weight = {{ "1u" if stage < 2 else "u32(exp(-min(drop / temperature(row), 80.0)) * (2147483648.0 / survey.w) + 0.5)" }};
    if (drop < REACH * temperature(row) && key <= cut.last_key{{ " && key / BINS == cut.coarse_bin" if stage % 2 }}) {
      atomicAdd(&histogram[key {{ "%" if stage % 2 else "/" }} BINS], weight);
    }
  }
  workgroupBarrier();
  for (var i = thread; i < {{ bins }}; i += {{ threads }}) {
    let held = atomicLoad(&histogram[i]);
    if (held > 0u) { atomicAdd(&{{ tallies }}[row * {{ histograms * tally_words }} + {{ own }} + i], held); }
  }
}
$ endif
