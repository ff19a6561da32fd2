$ set merges = true
$ include "attention/softmax.wgsl"

// Joins one head's splits. Each part is a weighted sum of values, then its largest score and total weight.
$ set teams = threads // value_quads
struct Part { sum: vec4f, largest: f32, total: f32 }
var<workgroup> sums: array<vec4f, {{ threads }}>;
var<workgroup> measures: array<vec2f, {{ teams + 1 }}>;

fn join(a: Part, sum: vec4f, measure: vec2f) -> Part {
  let largest = max(a.largest, measure.x);
  let fade = exp(vec2f(a.largest, measure.x) - largest);
  return Part(a.sum * fade.x + sum * fade.y, largest, a.total * fade.x + measure.y * fade.y);
}

fn run(group: i32, thread: i32) {
  let head = group % {{ key_heads * sharing }};
  let token = group / {{ key_heads * sharing }};
  let team = thread / {{ value_quads }};
  let quad = thread % {{ value_quads }};
  var part = Part(vec4f(), LOWEST, 0.0);
  for (var split = team; split < {{ splits }}; split += {{ teams }}) {
    part = join(part, load_part(token * {{ splits }} + split, head, quad), load_part(token * {{ splits }} + split, head, {{ value_quads }}).xy);
  }
  sums[thread] = part.sum;
  if (quad == 0) { measures[team] = vec2f(part.largest, part.total); }
  workgroupBarrier();
  if (team == 0) {
$ for t in range(1, teams)
    part = join(part, sums[{{ t * value_quads }} + quad], measures[{{ t }}]);
$ endfor
    store(token / {{ queries }}, token % {{ queries }}, head, quad, part.sum * reciprocal(part.total, part.largest, head));
  }
}
