$ include "recurrent/segments.wgsl"

fn kept_at(snapshot: i32, row: i32, quad: i32) -> i32 { return (snapshot * {{ width - 1 }} + row) * {{ quads }} + quad; }

// The rows before a segment's first are in the snapshot that it starts from.
fn row_of(segment: Segment, token: i32, quad: i32) -> vec4f {
  if (token >= segment.first) { return load_x(token, quad); }
  if (segment.state_in < 0) { return vec4f(); }
  return {{ snapshots }}[kept_at(segment.state_in, token - segment.first + {{ width - 1 }}, quad)];
}

// A thread for each four channels of each token.
fn run(group: i32, thread: i32) {
  let token = (group * {{ threads }} + thread) / {{ quads }};
  let quad = (group * {{ threads }} + thread) % {{ quads }};
  if (token >= {{ tokens }}) { return; }
  let segment = segment_at(load_segment_number(token));
  var sum = load_bias(quad);
$ for tap in range(width)
  let x{{ tap }} = row_of(segment, token - {{ width - 1 - tap }}, quad);
  sum += x{{ tap }} * load_taps({{ tap }}, quad);
$ endfor
  store(token, quad, {{ "silu4(sum)" if silu else "sum" }} * load_gate(token, quad));
  if (token == segment.first + segment.length - 1) {
$ for tap in range(1, width)
    {{ snapshots }}[kept_at(segment.state_out, {{ tap - 1 }}, quad)] = x{{ tap }};
$ endfor
  }
}
