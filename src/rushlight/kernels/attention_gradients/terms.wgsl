// Running maxima start finite, so that a row whose keys are all masked never takes infinity from itself.
const LOWEST = -0x1.fffffep+127f;

// No row from this one on has a term in an earlier column.
fn first_column(row: i32) -> i32 { return {{ "load_first(row)" if by_query else "row" if causal else "0" }}; }

// Whether a row up to this one may have a term in this column, or in a later one.
fn goes_on(row: i32, column: i32) -> bool {
$ if by_query
  return (column < {{ keys }}){{ " & (column <= row)" if causal }};
$ else
  return (column < {{ queries }}) & (load_first(column) <= row);
$ endif
}

// What a row takes from a column: a score, a weight, or the gradient of the product of their heads.
// `flow` is the weight's gradient.
fn term(batch: i32, head: i32, row: i32, column: i32, product: f32, flow: f32) -> f32 {
  let query = {{ "row" if by_query else "column" }};
  let key = {{ "column" if by_query else "row" }};
  let is_seen = (query < {{ queries }}) & (key < {{ keys }}) & (key >= load_first(query)){{ " & (key <= query)" if causal }};
$ if softcap
  let squashed = float_tanh(product * {{ scale }} / {{ softcap }});
  let score = squashed * {{ softcap }} + load_mask(batch, head, query, key);
  let slope = (1.0 - squashed * squashed) * {{ scale }};
$ else
  let score = product * {{ scale }} + load_mask(batch, head, query, key);
  let slope = {{ scale }};
$ endif
$ if result == "log_totals"
  return select(-infinity(), score, is_seen);
$ else
  let weight = float_exp(score - load_log_total(batch, head, query));
  return select(0.0, weight{{ " * (flow - load_overlap(batch, head, query)) * slope" if result != "v" }}, is_seen);
$ endif
}

$ if result == "log_totals"
// A sum of exponentials is held as its largest exponent, and the sum over that one's exponential.
fn joined(a: vec2f, b: vec2f) -> vec2f {
  let largest = max(a.x, b.x);
  return vec2f(largest, a.y * float_exp(a.x - largest) + b.y * float_exp(b.x - largest));
}

fn log_of(total: vec2f) -> f32 { return select(total.x + float_log(total.y), 0.0, is_zero(total.y)); }
$ endif
