$ include "recurrent/delta.wgsl"
$ set quads = chunk // 4
$ set strips = value_quads // columns

// Carries {{ 4 * columns }} columns of one head's state along one sequence, a chunk at a time, by the weights that
// `delta_mixing.wgsl` found. A thread takes four columns, of one token and then of every {{ chunk }}th block of the state.
var<workgroup> state: array<vec4f, {{ 4 * key_quads * columns }}>;
var<workgroup> residuals: array<vec4f, {{ threads }}>;
var<workgroup> changes: array<vec4f, {{ threads }}>;

$ macro four_rows(name)
Block({% for r in range(4) %}{{ name }}[(4 * row + {{ r }}) * {{ columns }} + own], {% endfor %})
$ endmacro
fn held(row: i32, own: i32) -> Block { return {{ four_rows("state") | trim }}; }

fn four_residuals(row: i32, own: i32) -> Block { return {{ four_rows("residuals") | trim }}; }

fn hold(row: i32, own: i32, block: Block) {
$ for r in range(4)
  state[(4 * row + {{ r }}) * {{ columns }} + own] = block[{{ r }}];
$ endfor
}

fn run(group: i32, thread: i32) {
  let head = group / {{ strips }} % {{ heads }};
  let key_head = head / {{ sharing }};
  let segment = segment_at(group / {{ strips * heads }});
  let last = segment.first + segment.length - 1;
  let i = thread / {{ columns }};
  let own = thread % {{ columns }};
  let column = group % {{ strips }} * {{ columns }} + own;
  for (var row = i; row < {{ key_quads }}; row += {{ chunk }}) { hold(row, own, read_block(segment.state_in, head, row, column)); }

  for (var first = segment.first; first <= last; first += {{ chunk }}) {
    let token = min(first + i, last);
    let v = load_v(token, head, column);
    let factors = load_mixing(token, head, {{ 2 * quads }});
$ for quad in range(2 * quads)
    let weights{{ quad }} = load_mixing(token, head, {{ quad }});
$ endfor
    workgroupBarrier();

    var for_key = vec4f();
    var for_query = vec4f();
    for (var row = 0; row < {{ key_quads }}; row++) {
      let block = held(row, own);
      for_key += block * load_k(token, key_head, row);
      for_query += block * load_q(token, key_head, row);
    }
    residuals[thread] = v - for_key * factors.x;
    workgroupBarrier();

    var change = vec4f();
    var answer = for_query * factors.y;
$ for quad in range(quads)
    let residuals{{ quad }} = four_residuals({{ quad }}, own);
    change += residuals{{ quad }} * weights{{ quad }};
    answer += residuals{{ quad }} * weights{{ quads + quad }};
$ endfor
    changes[thread] = select(vec4f(), change, first + i <= last);
    if (first + i <= last) { store(token, head, column, answer); }
    workgroupBarrier();

    for (var row = i; row < {{ key_quads }}; row += {{ chunk }}) {
      var block = held(row, own) * factors.z;
      for (var j = 0; j < {{ chunk }}; j++) {
        block += outer(load_k(min(first + j, last), key_head, row), changes[j * {{ columns }} + own]);
      }
      hold(row, own, block);
    }
  }
  for (var row = i; row < {{ key_quads }}; row += {{ chunk }}) { write_block(segment.state_out, head, row, column, held(row, own)); }
}
