$ include "recurrent/delta.wgsl"
$ set quads = chunk // 4

// How the {{ chunk }} tokens of a chunk affect one another, for one head. Let r[i] be token i's value less what the state
// before the chunk, decayed until i, answers for its key. With unit keys and d(i, j) the decay from j until i,
// the change that token i makes is
//     u[i] = rate[i] * (r[i] - sum over j < i of d(i, j) * k[i].k[j] * u[j]),
// which is solved here as u = X r. Each token's row of the result holds
//     the weights of r in its change, as that stands at the chunk's end;
//     the weights of r in its answer;
//     the factors on the old state in its r and in its answer, and the decay over the whole chunk.
alias Square = array<array<vec4f, {{ quads }}>, {{ chunk }}>;
var<workgroup> key_scales: array<f32, {{ chunk }}>;
var<workgroup> log_decays: array<f32, {{ chunk }}>;
var<workgroup> between_keys: Square;
var<workgroup> query_to_keys: Square;
var<workgroup> solution: Square;

// Each segment has room for one chunk more than its tokens fill, so that it can start on a chunk of its own.
fn first_chunk(number: i32) -> i32 { return segment_at(number).first / {{ chunk }} + number; }

// Summed afresh, since a difference of running sums would lose a slow decay that follows a steep one.
fn decay_between(after: vec4i, until: i32) -> vec4f {
  var sum = vec4f();
  for (var m = 0; m <= until; m++) { sum += select(vec4f(), vec4f(log_decays[m]), vec4i(m) > after); }
  return vec4f({% for lane in "xyzw" %}float_exp(sum.{{ lane }}), {% endfor %});
}

// A thread for each four columns of each row.
fn run(group: i32, thread: i32) {
  let head = group % {{ heads }};
  let key_head = head / {{ sharing }};
  var number = 0;
  while (number + 1 < {{ segments }} && first_chunk(number + 1) <= group / {{ heads }}) { number++; }
  let segment = segment_at(number);
  let first = segment.first + (group / {{ heads }} - first_chunk(number)) * {{ chunk }};
  let last = segment.first + segment.length - 1;
  if (first > last) { return; }

  let i = thread / {{ quads }};
  let quad = thread % {{ quads }};
  let j = 4 * quad + vec4i(0, 1, 2, 3);
  // Beyond its end a segment repeats its last token, since a weight of zero would not hide another's NaN.
  let token = min(first + i, last);
  let others = min(first + j, vec4i(last));
  var kk = vec4f();
  var qk = vec4f();
  var squares = vec2f();
  for (var c = 0; c < {{ key_quads }}; c++) {
    let q = load_q(token, key_head, c);
    let k = load_k(token, key_head, c);
    let keys = mat4x4f({% for lane in "xyzw" %}load_k(others.{{ lane }}, key_head, c), {% endfor %});
    kk += k * keys;
    qk += q * keys;
    squares += vec2f(dot(k, k), dot(q, q));
  }
  let key_scale = to_unit(squares.x);
  let query_scale = to_unit(squares.y) * {{ scale }};
  let rate = load_rate(token, head);
  if (quad == 0) {
    key_scales[i] = key_scale;
    log_decays[i] = select(0.0, load_log_decay(token, head), first + i <= last);
  }
  workgroupBarrier();

  let faded = decay_between(j, i) * vec4f({% for lane in "xyzw" %}key_scales[j.{{ lane }}], {% endfor %});
  between_keys[i][quad] = kk * faded * (rate * key_scale);
  query_to_keys[i][quad] = qk * faded * query_scale;
  solution[i][quad] = select(vec4f(), vec4f(rate), j == vec4i(i));
  workgroupBarrier();

  // Forward substitution, in which columns are independent.
  if (i == 0) {
    for (var row = 1; row < {{ chunk }}; row++) {
      var x = solution[row][quad];
      for (var m = 0; m < row; m++) { x -= solution[m][quad] * between_keys[row][m / 4][m % 4]; }
      solution[row][quad] = x;
    }
  }
  workgroupBarrier();

  if (first + i > last) { return; }
  var in_answer = vec4f();
  for (var m = 0; m <= i; m++) { in_answer += solution[m][quad] * query_to_keys[i][m / 4][m % 4]; }
  let until_end = decay_between(vec4i(i, -1, -1, -1), {{ chunk - 1 }});
  store(token, head, quad, solution[i][quad] * (until_end.x * key_scale));
  store(token, head, {{ quads }} + quad, in_answer);
  if (quad == 0) {
    let since_start = decay_between(vec4i(-1), i).x;
    store(token, head, {{ 2 * quads }}, vec4f(since_start * key_scale, since_start * query_scale, until_end.y, 0.0));
  }
}
