$ from "lanes.wgsl" import across
// A leader sums up some tokens: their best score and its place and, in a survey, their lowest finite score
// and their total weight relative to the best. NaN is the best of all, so that it is noticed.
const LOWEST = -1e30;
var<workgroup> leaders: array<vec4f, {{ threads }}>;

fn no_leader() -> vec4f { return vec4f(-infinity(), {{ count }}.0, -LOWEST, 0.0); }

fn leader_of(score: f32, place: i32) -> vec4f {
  return vec4f(score, f32(place), select(-LOWEST, score, score > LOWEST), 1.0);
}

fn combine(a: vec4f, b: vec4f) -> vec4f {
  let second = !is_nan(a.x) & (is_nan(b.x) | (b.x > a.x) | ((b.x == a.x) & (b.y < a.y)));
  let best = select(a, b, second);
$ if surveys
  let other = select(b, a, second);
  let weight = exp(max((max(other.x, LOWEST) - max(best.x, LOWEST)) / temperature(), -80.0));
  return vec4f(best.xy, min(a.z, b.z), best.w + other.w * weight);
$ else
  return best;
$ endif
}

fn across_workgroup(own: vec4f, thread: i32) -> vec4f {
  let lane = thread;
  var leader = own;
{{ across("leader", "leaders", "combine", threads) }}
  return leader;
}
