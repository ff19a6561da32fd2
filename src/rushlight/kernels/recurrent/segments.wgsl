struct Segment { {% for name in fields %}{{ name }}: i32, {% endfor %}}

fn segment_at(number: i32) -> Segment {
  return Segment({% for name in fields %}load_segment(number, {{ loop.index0 }}), {% endfor %});
}
