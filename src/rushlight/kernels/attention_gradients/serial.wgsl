$ include "attention_gradients/terms.wgsl"

// Each thread sums one row by itself, with no barrier.
$ set flow_quads = value_quads if result in ("q", "k") else 0
$ set result_quads = {"log_totals": 0, "v": value_quads}.get(result, quads)
fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ planes * rows }}) { return; }
  let row = job % {{ rows }};
  let head = job / {{ rows }} % {{ heads }};
  let batch = job / {{ rows }} / {{ heads }};
$ for d in range(quads)
  let head{{ d }} = load_row_head(batch, row, head, {{ d }});
$ endfor
$ for d in range(flow_quads)
  let flow{{ d }} = load_row_flow(batch, row, head, {{ d }});
$ endfor
$ for d in range(result_quads)
  var sum{{ d }} = vec4f();
$ else
  var total = vec2f(LOWEST, 0.0);
$ endfor
  for (var column = first_column(row); goes_on(row, column); column++) {
    var product = 0.0;
    var flow = 0.0;
$ for d in range(quads)
    let other{{ d }} = load_column_head(batch, column, head, {{ d }});
    product += dot(head{{ d }}, other{{ d }});
$ endfor
$ for d in range(flow_quads)
    flow += dot(flow{{ d }}, load_column_flow(batch, column, head, {{ d }}));
$ endfor
    let taken = term(batch, head, row, column, product, flow);
$ for d in range(result_quads)
    sum{{ d }} += taken * {{ "load_column_flow(batch, column, head, %d)" % d if result == "v" else "other%d" % d }};
$ else
    total = joined(total, vec2f(taken, 1.0));
$ endfor
  }
$ for d in range(result_quads)
  store(batch, row, head, {{ d }}, sum{{ d }});
$ else
  store(batch, head, row, log_of(total));
$ endfor
}
