// One token's {{ top_k }} best of {{ experts }} experts. An expert finds its rank by counting those that beat it.
// They are compared as integers, so that even NaNs leave every rank with one expert.
var<workgroup> scores: array<f32, {{ experts }}>;
var<workgroup> keys: array<i32, {{ experts }}>;
var<workgroup> best: array<i32, {{ top_k }}>;

$ if alone
// With one token, an expert's row is the count of chosen experts with lower numbers.
fn chosen_below(expert: i32) -> i32 {
  return 0{% for rank in range(top_k) %} + i32(best[{{ rank }}] < expert){% endfor %};
}
$ endif

fn run(token: i32, thread: i32) {
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let score = load_score(token, expert);
    scores[expert] = score;
    keys[expert] = sort_key(score);
  }
  workgroupBarrier();
  for (var expert = thread; expert < {{ experts }}; expert += {{ threads }}) {
    let key = keys[expert];
    var rank = 0;
    for (var other = 0; other < {{ experts }}; other++) {
      rank += i32((keys[other] > key) | ((keys[other] == key) & (other < expert)));
    }
    if (rank < {{ top_k }}) { best[rank] = expert; }
  }
  workgroupBarrier();

  for (var rank = thread; rank < {{ top_k }}; rank += {{ threads }}) {
    let expert = best[rank];
    let highest = scores[best[0]];
    var total = 0.0;
    for (var i = 0; i < {{ top_k if renormalize else experts }}; i++) {
      total += float_exp(scores[{{ "best[i]" if renormalize else "i" }}] - highest);
    }
    store_weight(token, rank, float_exp(scores[expert] - highest) / total);
$ if alone
    let row = chosen_below(expert);
    store_row(0, rank, row);
    store_token(row, 0);
    store_group({{ experts + 1 }} + row, expert);
$ else
    store_choice(token, rank, expert);
$ endif
  }
$ if alone
  for (var expert = thread; expert <= {{ experts }}; expert += {{ threads }}) { store_group(expert, chosen_below(expert)); }
$ endif
}
