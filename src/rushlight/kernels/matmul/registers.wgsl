$ include "matmul/gate.wgsl"

// Each thread sums {{ rows }} x 4 results by itself, with no barrier.
$ macro vector(name, index)
{{- name }}{{ "[%d]" % index if run > 4 else "" -}}
$ endmacro

$ if rounding
$ include "matmul/rounded_row.wgsl"
$ endif

fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let quad = job % {{ quads }};
  let row = job / {{ quads }} % {{ tiles_m }} * {{ rows }};
  let batch = job / ({{ quads }} * {{ tiles_m }});
$ for i in range(rows)
  var square{{ i }} = 0.0;
$ for h in range(halves)
  var sum{{ i }}_{{ h }} = vec4f();
$ endfor
$ endfor
$ if rounding
  var measured = vec3f();
  for (var i = 0; i < {{ runs * run // 4 }}; i++) { measured = join(measured, measure(i)); }
  prepare(measured);
$ endif
  for (var k = 0; k < {{ runs }}; k++) {
$ if eps
    let gain = load_gain(k);
$ endif
$ for h in range(halves)
$ for j in range(4)
    let b{{ h }}_{{ j }} = load_b(batch + {{ h }}, quad * 4 + {{ j }}, k);
$ endfor
$ endfor
$ for i in range(rows)
$ if not rounding
    let a{{ i }} = load_a(batch, row + {{ i }}, k);
$ endif
$ for v in range(run // 4)
    {
      var x = {{ "rounded(k * %d + %d)" % (run // 4, v) if rounding else vector("a%d" % i, v) }};
$ if eps
      square{{ i }} += dot(x, x);
      x *= {{ vector("gain", v) }};
$ endif
$ for h in range(halves)
      sum{{ i }}_{{ h }} += vec4f({% for j in range(4) %}dot(x, {{ vector("b%d_%d" % (h, j), v) }}), {% endfor %});
$ endfor
    }
$ endfor
$ endfor
  }
$ for i in range(rows)
$ if eps
  let scale{{ i }} = float_rsqrt(square{{ i }} / f32({{ k }}) + {{ eps }});
$ for h in range(halves)
  sum{{ i }}_{{ h }} *= scale{{ i }};
$ endfor
$ endif
  store(batch, row + {{ i }}, quad, {{ "gate4(sum%d_0) * sum%d_1" % (i, i) if halves == 2 else "sum%d_0" % i }});
$ endfor
}
