$ include "matmul/gate.wgsl"

// Adds up the parts of a product whose K was split {{ splits }} ways. A thread takes four results.
fn total(row: i32, half: i32, quad: i32) -> vec4f {
  return {% for split in range(splits) %}load_part({{ split }}, row, half, quad) + {% endfor %}vec4f();
}

fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let row = job / {{ quads }};
  let quad = job % {{ quads }};
  store(0, row, quad, {{ "gate4(total(row, 0, quad)) * total(row, 1, quad)" if halves == 2 else "total(row, 0, quad)" }});
}
