// A number beyond f16's range is an error. Where sequences share a step it becomes NaN, which fails only its own.
fn for_cache(x: vec4f) -> vec4f {
$ if paged
  return select(x, vec4f(nan()), abs(x) >= vec4f(65520.0));
$ else
  return vec4f({% for c in "xyzw" %}fit_cache(x.{{ c }}), {% endfor %});
$ endif
}
