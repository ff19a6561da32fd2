$ if halves == 2
// A gated product gives `gate(first half) * second half`.
$ set squashed = {"silu": "x", "gelu_tanh": "x * (x * x * 0.0713548163 + 1.5957691216)"}[activation]
fn gate(x: f32) -> f32 { return x * sigmoid({{ squashed }}); }

fn gate4(x: vec4f) -> vec4f { return vec4f(gate(x.x), gate(x.y), gate(x.z), gate(x.w)); }
$ endif
