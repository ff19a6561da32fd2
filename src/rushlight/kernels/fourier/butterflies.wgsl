fn times(a: vec2f, b: vec2f) -> vec2f {
  return a * b.x + vec2f(-a.y, a.x) * b.y;
}

fn twisted(row: i32, i: i32, root: i32) -> vec2f {
  let z = vec2f(load(row, i, 0), load(row, i, 1));
  return {{ "times(z, vec2f(load_root(root, 0), load_root(root, 1)))" if span > 1 else "z" }};
}

fn put(row: i32, i: i32, z: vec2f) {
  store(row, i, 0, z.x);
  store(row, i, 1, z.y);
}

fn run(group: i32, thread: i32) {
  let job = group * {{ threads }} + thread;
  if (job >= {{ jobs }}) { return; }
  let row = job / {{ each }};
  let butterfly = job - row * {{ each }};
  let merged = butterfly / {{ span }};
  let frequency = butterfly - merged * {{ span }};
$ for i in range(radix)
  let z{{ i }} = twisted(row, butterfly + {{ i * each }}, frequency * {{ i * each // span }});
$ endfor
  let first = merged * {{ radix * span }} + frequency;
$ for k in range(radix)
  put(row, first + {{ k * span }}, z0{% for i in range(1, radix) %} + {{ turns[i * k % radix].format("z%d" % i) }}{% endfor %});
$ endfor
}
