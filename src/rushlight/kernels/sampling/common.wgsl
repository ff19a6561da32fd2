$ from "lanes.wgsl" import across
// A leader sums up some tokens: their best score and its place and, in a survey, their lowest finite score
// and their total weight relative to the best. All four are finite, whatever the scores are.
const LOWEST = -1e30;
var<workgroup> leaders: array<vec4f, {{ threads }}>;
$ if surveys
var<private> row_temperature: f32;
$ endif

fn no_leader() -> vec4f { return vec4f(-0x1.fffffep+127f, {{ count }}.0, -LOWEST, 0.0); }

// Minus infinity never leads. NaN and plus infinity always do, from a place that is no token's.
fn leader_of(score: f32, place: i32) -> vec4f {
  let finite = to_finite(score);
  let usual = vec4f(finite, f32(place), select(-LOWEST, finite, finite > LOWEST), 1.0);
  return select(vec4f(finite, select(-1.0, {{ count }}.0, finite < 0.0), -LOWEST, 0.0), usual, is_finite(score));
}

fn names_a_token(leader: vec4f) -> bool { return (leader.y >= 0.0) & (leader.y < {{ count }}.0); }

fn combine(a: vec4f, b: vec4f) -> vec4f {
  let second = (b.x > a.x) | ((b.x == a.x) & (b.y < a.y));
  let best = select(a, b, second);
$ if surveys
  let other = select(b, a, second);
  let weight = exp(max((max(other.x, LOWEST) - max(best.x, LOWEST)) / row_temperature, -80.0));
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
