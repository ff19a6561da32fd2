// Some neighbouring queries of one sequence, and where their keys are. Kernels count queries from its first.
struct Sequence {
  batch: i32,     // In the operands. A paged op has only one.
  first: i32,     // Where its queries start in the operands.
  length: i32,
  position: i32,  // Of its first query.
  lane: i32,
}

// A row is one query of one of the heads that share a key head.
struct Tile { sequence: Sequence, first_row: i32 }

$ if paged
$ if tile_rows is defined
fn segment(number: i32) -> Sequence {
  return Sequence(0, {% for name in ("first", "length", "position", "lane") %}load_segment(number, {{ fields.index(name) }}), {% endfor %});
}

// Each segment has room for one tile more than its rows fill, so that it can start on a tile of its own.
fn first_tile(number: i32) -> i32 { return segment(number).first * {{ sharing }} / {{ tile_rows }} + number; }

fn tile_at(tile: i32) -> Tile {
  var number = 0;
$ for bit in range((most_segments - 1).bit_length() - 1, -1, -1)
  let later{{ bit }} = min(number + {{ 2 ** bit }}, {{ segments }} - 1);
  number = select(number, later{{ bit }}, first_tile(later{{ bit }}) <= tile);
$ endfor
  return Tile(segment(number), (tile - first_tile(number)) * {{ tile_rows }});
}
$ else
fn token_at(token: i32) -> Sequence { return Sequence(0, token, 1, load_position(token), load_lane(token)); }
$ endif

fn end_of_keys(sequence: Sequence, query: i32) -> i32 { return sequence.position + min(query + 1, sequence.length); }

// Beyond the sequence this gives its last key, since a weight of zero would not hide another's NaN.
fn slot_of(sequence: Sequence, key: i32) -> i32 {
  return load_page(sequence.lane, clamp(key, 0, sequence.position + sequence.length - 1));
}

fn slot_before(sequence: Sequence, key: i32, stop: i32) -> i32 { return slot_of(sequence, min(key, stop - 1)); }
$ else
$ if tile_rows is defined
fn tile_at(tile: i32) -> Tile {
  let tiles = ({{ queries * sharing }} + {{ tile_rows - 1 }}) / {{ tile_rows }};
  return Tile(Sequence(tile / tiles, 0, {{ queries }}, {{ 0 if offset is none else offset }}, 0), tile % tiles * {{ tile_rows }});
}
$ else
fn token_at(token: i32) -> Sequence {
  let query = token % {{ queries }};
  return Sequence(token / {{ queries }}, query, 1, {{ 0 if offset is none else offset }} + query, 0);
}
$ endif

fn end_of_keys(sequence: Sequence, query: i32) -> i32 {
$ if offset is none
  return {{ keys }};
$ else
  return min({{ keys }}, sequence.position + query + 1);
$ endif
}

fn slot_of(sequence: Sequence, key: i32) -> i32 { return key; }

// Beyond the last key, the readers give zeros.
fn slot_before(sequence: Sequence, key: i32, stop: i32) -> i32 { return select({{ keys }}, key, key < stop); }
$ endif

fn start_of_keys(sequence: Sequence, query: i32) -> i32 {
$ if window
  return max(sequence.position + min(query + 1, sequence.length) - {{ window }}, 0);
$ else
  return 0;
$ endif
}

// A query's place in the operands. One beyond the sequence repeats its last.
fn row_of(sequence: Sequence, query: i32) -> i32 { return sequence.first + min(query, sequence.length - 1); }
