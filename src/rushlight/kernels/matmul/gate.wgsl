$ if halves == 2
// A gated product gives `gate(first half) * second half`.
fn gate(x: f32) -> f32 { return x * sigmoid(x); }

fn gate4(x: vec4f) -> vec4f { return vec4f(gate(x.x), gate(x.y), gate(x.z), gate(x.w)); }
$ endif
