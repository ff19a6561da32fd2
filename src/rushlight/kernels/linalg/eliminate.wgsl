// Gaussian elimination of one matrix's columns from {{ first }} on.
fn run(group: i32, thread: i32) {
  let matrix = group * {{ threads }} + thread;
  if (matrix >= {{ jobs }}) { return; }
  let n = {{ size }};
  let top = matrix * n;
$ if first == 0
  for (var i = 0; i < n; i++) {
    {{ origins }}[top + i] = i;
    for (var j = 0; j < n; j++) { {{ factors }}[(top + i) * n + j] = load(matrix, i, j); }
  }
$ endif
  for (var k = {{ first }}; k < {{ stop }}; k++) {
    let pivot_row = (top + k) * n;
    var best = k;
$ if pivoting
    var largest = 0u;
    for (var i = k; i < n; i++) {
      let candidate = magnitude_bits({{ factors }}[(top + i) * n + k]);
      best = select(best, i, candidate > largest);
      largest = max(largest, candidate);
    }
    for (var j = 0; j < n; j++) {
      let moved = {{ factors }}[pivot_row + j];
      {{ factors }}[pivot_row + j] = {{ factors }}[(top + best) * n + j];
      {{ factors }}[(top + best) * n + j] = moved;
    }
    let origin = {{ origins }}[top + k];
    {{ origins }}[top + k] = {{ origins }}[top + best];
    {{ origins }}[top + best] = origin;
$ endif
    {{ swaps }}[top + k] = best;
    // A column of zeros is left as it is, so that a singular matrix's determinant is 0 and not NaN.
    let pivot = select({{ factors }}[pivot_row + k], 1.0, is_zero({{ factors }}[pivot_row + k]));
    for (var i = k + 1; i < n; i++) {
      let row = (top + i) * n;
      let ratio = float_div({{ factors }}[row + k], pivot);
      {{ factors }}[row + k] = ratio;
      for (var j = k + 1; j < n; j++) { {{ factors }}[row + j] -= ratio * {{ factors }}[pivot_row + j]; }
    }
  }
}
