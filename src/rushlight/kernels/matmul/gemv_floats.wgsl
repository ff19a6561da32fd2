// x is staged in f32. A block's eight quads lie in eight planes, so that neighbouring lanes read neighbouring words.
$ set plane = staged_blocks + 1
var<workgroup> staged: array<vec4f, {{ tokens * 8 * plane }}>;

// The lanes take turns at runs of {{ run }}, as they do at the weights.
fn stage_quad(token: i32, i: u32, x: vec4f) {
  let turn = i % {{ 8 * lanes }} / {{ run // 4 }};
  let quad = turn / {{ lanes }} * {{ run // 4 }} + i % {{ run // 4 }};
  staged[(u32(token) * 8 + quad) * {{ plane }} + i / {{ 8 * lanes }} * {{ lanes }} + turn % {{ lanes }}] = x;
}

fn stage_eight(token: i32, i: u32, low: vec4f, high: vec4f) {
  stage_quad(token, 2 * i, low);
  stage_quad(token, 2 * i + 1, high);
}

fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

$ if format and tokens == 1
$ set name = format.name
$ set quads_per_scale = 8 // format.scales_per_block
// The scale, the codes' offset and the minimum are applied once to a sum, and not to every weight.
fn multiply(given: Sums, weights: Rows, block: i32) -> Sums {
  var sums = given;
$ for first in range(0, 8, quads_per_scale)
  {
$ for quad in range(first, first + quads_per_scale)
    let x{{ quad }} = staged[{{ quad * plane }} + block];
$ endfor
    let x_sums = x{{ first }}{% for quad in range(first + 1, first + quads_per_scale) %} + x{{ quad }}{% endfor %};
    let x_sum = x_sums.x + x_sums.y + x_sums.z + x_sums.w;
$ for r in range(rows)
    var sum{{ r }} = x_sum * -{{ 2 ** format.bits + format.zero }}.0;
$ for quad in range(first, first + quads_per_scale)
    sum{{ r }} = add_dot(sum{{ r }}, {{ name }}_raised(opened(weights[{{ r }}]), {{ quad }}u), x{{ quad }});
$ endfor
    sums[{{ r }}] = fma(sum{{ r }}, {{ name }}_scale(opened(weights[{{ r }}]), {{ first }}u), sums[{{ r }}]);
$ if format.minimum
    sums[{{ r }}] -= {{ name }}_minimum(opened(weights[{{ r }}]), {{ first }}u) * x_sum;
$ endif
$ endfor
  }
$ endfor
  return sums;
}
$ else
// Each weight is decoded once for all the tokens.
fn multiply(given: Sums, weights: Rows, block: i32) -> Sums {
  var sums = given;
$ for quad in range(8)
  {
$ for t in range(tokens)
    let x{{ t }} = staged[{{ (t * 8 + quad) * plane }} + block];
$ endfor
$ for r in range(rows)
    let w{{ r }} = {{ "%s_weights(opened(weights[%d]), %du)" % (format.name, r, quad) if format else "weights[%d][%d]" % (r, quad) }};
$ for t in range(tokens)
    sums[{{ r * tokens + t }}] = add_dot(sums[{{ r * tokens + t }}], w{{ r }}, x{{ t }});
$ endfor
$ endfor
  }
$ endfor
  return sums;
}
$ endif
