$ include "attention_gradients/terms.wgsl"

// {{ tile.rows }} rows stream their columns {{ tile.columns }} at a time. A team of {{ lanes }} threads shares four rows. Each finds
// their terms in its share of the columns, and then sums all the terms for its share of the channels.
$ set teams = tile.rows // 4
$ set own_columns = tile.columns // lanes
$ set widths = {"head": quads, "flow": value_quads}
$ set multiplied = ["head", "flow"] if result in ("q", "k") else ["head"]
$ set streamed = ["head"] if result == "log_totals" else ["head", "flow"]
$ set summed = "flow" if result == "v" else "head"
$ set own_quads = (widths[summed] + lanes - 1) // lanes
// Lines are padded by one vec4, so that they spread over the banks.
$ for name in multiplied
var<workgroup> row_{{ name }}s: array<vec4f, {{ tile.rows * (widths[name] + 1) }}>;
$ endfor
$ for name in streamed
var<workgroup> column_{{ name }}s: array<vec4f, {{ tile.columns * (widths[name] + 1) }}>;
$ endfor
$ if result == "log_totals"
var<workgroup> shares: array<vec2f, {{ 4 * threads }}>;
$ else
var<workgroup> terms: array<vec4f, {{ tile.columns * (teams + 1) }}>;
$ endif

$ macro stage(side, name, first, count)
$ set width = widths[name]
  for (var i = thread; i < {{ count * width }}; i += {{ threads }}) {
    {{ side }}_{{ name }}s[i + i / {{ width }}] = load_{{ side }}_{{ name }}(batch, {{ first }} + i / {{ width }}, head, i % {{ width }});
  }
$ endmacro

fn run(group: i32, thread: i32) {
  let head = group % {{ heads }};
  let batch = group % {{ planes }} / {{ heads }};
  // Under a causal mask the last queries and the first keys have the most terms, so they start first.
  let first_row = ({% if by_query %}{{ tiles }} - 1 - {% endif %}group / {{ planes }}) * {{ tile.rows }};
  let lane = thread % {{ lanes }};
  let team = thread / {{ lanes }};
  let row = first_row + team * 4;
$ for name in multiplied
{{ stage("row", name, "first_row", tile.rows) }}
$ endfor
$ for r in range(4)
$ if result == "log_totals"
  var total{{ r }} = vec2f(LOWEST, 0.0);
$ else
$ for c in range(own_quads)
  var sum{{ r }}_{{ c }} = vec4f();
$ endfor
$ endif
$ endfor

  for (var first = first_column(first_row); goes_on(first_row + {{ tile.rows - 1 }}, first); first += {{ tile.columns }}) {
$ for name in streamed
{{ stage("column", name, "first", tile.columns) }}
$ endfor
    workgroupBarrier();

$ for j in range(own_columns)
    var head{{ j }} = vec4f();
    var flow{{ j }} = vec4f();
$ endfor
$ for name in multiplied
$ set line = widths[name] + 1
    for (var d = 0; d < {{ widths[name] }}; d++) {
      let own = transpose(mat4x4f({% for r in range(4) %}row_{{ name }}s[(team * 4 + {{ r }}) * {{ line }} + d], {% endfor %}));
$ for j in range(own_columns)
      let x{{ j }} = column_{{ name }}s[(lane + {{ j * lanes }}) * {{ line }} + d];
      {{ name }}{{ j }} = fma(own[3], x{{ j }}.wwww, fma(own[2], x{{ j }}.zzzz, fma(own[1], x{{ j }}.yyyy, fma(own[0], x{{ j }}.xxxx, {{ name }}{{ j }}))));
$ endfor
    }
$ endfor
$ for j in range(own_columns)
    let taken{{ j }} = vec4f({% for r in range(4) %}term(batch, head, row + {{ r }}, first + lane + {{ j * lanes }}, head{{ j }}[{{ r }}], flow{{ j }}[{{ r }}]), {% endfor %});
$ if result == "log_totals"
$ for r in range(4)
    total{{ r }} = joined(total{{ r }}, vec2f(taken{{ j }}[{{ r }}], 1.0));
$ endfor
$ else
    terms[(lane + {{ j * lanes }}) * {{ teams + 1 }} + team] = taken{{ j }};
$ endif
$ endfor
    workgroupBarrier();

$ if result != "log_totals"
    for (var column = 0; column < {{ tile.columns }}; column++) {
      let taken = terms[column * {{ teams + 1 }} + team];
$ for c in range(own_quads)
      let x{{ c }} = column_{{ summed }}s[column * {{ widths[summed] + 1 }} + min(lane + {{ c * lanes }}, {{ widths[summed] - 1 }})];
$ for r in range(4)
      sum{{ r }}_{{ c }} = fma(vec4f(taken[{{ r }}]), x{{ c }}, sum{{ r }}_{{ c }});
$ endfor
$ endfor
    }
    workgroupBarrier();
$ endif
  }

$ if result == "log_totals"
$ for r in range(4)
  shares[(team * 4 + {{ r }}) * {{ lanes }} + lane] = total{{ r }};
$ endfor
  workgroupBarrier();
  if (lane < 4) {
    var total = vec2f(LOWEST, 0.0);
    for (var i = 0; i < {{ lanes }}; i++) { total = joined(total, shares[(team * 4 + lane) * {{ lanes }} + i]); }
    store(batch, head, row + lane, log_of(total));
  }
$ else
$ for c in range(own_quads)
  if (lane + {{ c * lanes }} < {{ widths[summed] }}) {
$ for r in range(4)
    store(batch, row + {{ r }}, head, lane + {{ c * lanes }}, sum{{ r }}_{{ c }});
$ endfor
  }
$ endfor
$ endif
}
