// The rows from `first` to before `end` all go to `expert`.
struct Band { first: i32, end: i32, expert: i32 }
var<private> band: Band;

fn row_in_band(row: i32) -> i32 { return min(band.first + row, band.end - 1); }

fn load_a(batch: i32, row: i32, k: i32) -> {{ moved.load_a }} { return load_a_anywhere(0, row_in_band(row), k); }

fn load_b(half: i32, row: i32, k: i32) -> {{ moved.load_b }} {
  return load_b_anywhere((band.expert - {{ held.start }}) * {{ strides[0] }} + half * {{ strides[1] }}, row, k);
}

$ if "load_factor" in moved
fn load_factor(row: i32) -> f32 { return load_factor_anywhere(row_in_band(row)); }
$ endif

fn store(batch: i32, row: i32, column: i32, value: {{ moved.store }}) {
  if (band.first + row < band.end) { store_anywhere(0, band.first + row, column, value); }
}

$ include product

$ if band_rows == 1
fn find_band(number: i32) -> Band { return Band(number, number + 1, load_group({{ experts + 1 }} + number)); }
$ else
// Each earlier expert may leave one band part full, so this numbering has room for all. It needs no table.
fn first_band(expert: i32) -> i32 { return load_group(expert) / {{ band_rows }} + expert; }

fn find_band(number: i32) -> Band {
  var expert = 0;
$ for level in range((experts - 1).bit_length() - 1, -1, -1)
  {
    let later = min(expert + {{ 2 ** level }}, {{ experts - 1 }});
    expert = select(expert, later, first_band(later) <= number);
  }
$ endfor
  return Band(load_group(expert) + (number - first_band(expert)) * {{ band_rows }}, load_group(expert + 1), expert);
}
$ endif

fn run_band(group: i32, thread: i32) {
  let found = find_band(group % {{ bands }});
  if (found.first >= found.end || found.expert < {{ held.start }} || found.expert >= {{ held.stop }}) { return; }
  band = found;
  run(group / {{ bands }}, thread);
}
