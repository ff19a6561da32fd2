{{ enables }}
override THREADS: u32 = {{ threads }};
@group(0) @binding(0) var<uniform> sizes: array<vec4i, {{ vectors }}>;
// No grid has a depth, which a compiler cannot know. Unlike a uniform, it costs no wait for memory.
var<private> unknown_zero: u32;
{{ declarations }}
{{ faults }}
{{ code }}

@compute {{ attributes }}@workgroup_size(THREADS)
fn main(
  @builtin(workgroup_id) id: vec3u,
$ if folded_groups is not none
  @builtin(num_workgroups) grid: vec3u,
$ endif
  @builtin(local_invocation_index) thread: u32,
) {
  unknown_zero = id.z;
$ if folded_groups is none
  {{ entry }}(i32(id.x), i32(thread));
$ else
  let group = i32(id.y * grid.x + id.x);
  if (group < {{ folded_groups }}) { {{ entry }}(group, i32(thread)); }
$ endif
}
