// Forward substitution, for one column of the right-hand side.
fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let matrix = job / {{ columns }};
  let column = job - matrix * {{ columns }};
  var solved = array<f32, {{ room }}>();
  for (var i = 0; i < {{ size }}; i++) {
    var rest = load(matrix, i, column);
    for (var j = 0; j < i; j++) { rest -= load_matrix(matrix, i, j) * solved[j]; }
    solved[i] = {{ "rest" if unit else "float_div(rest, load_matrix(matrix, i, i))" }};
    store(matrix, i, column, solved[i]);
  }
}
