// For `decode.wgsl`, when the queries are ready and the cache holds the token's own key and value.
alias Stored = {{ "vec4u" if halves else "array<vec4f, 2>" }};

fn stage_heads(sequence: Sequence, first_head: i32, thread: i32) {
  for (var i = thread; i < {{ heads * lanes * 2 }}; i += {{ threads }}) {
    staged[i] = load_query(sequence.batch, sequence.first, first_head + i / {{ lanes * 2 }}, i % {{ lanes * 2 }});
  }
}
