// Joins the splits with the sink, and applies the gate.
// uses: attention sink

const THREADS = 256u;

var<storage> input: array<f32>;

fn merged(token: u32, place: Place, head: u32, element: u32) -> f32 {
  var peak = LOWEST;
  if p.sinks_at != NONE { peak = constants[p.sinks_at + head]; }
  var sums = vec2f(0.0, f32(p.sinks_at != NONE));
  let count = split_pages(seen_by(place)).y;
  for (var split = 0u; split < count; split++) {
    let at = split_at(token, head, split);
    let own = splits[at + p.padded];
    let both = max(peak, own);
    sums = sums * exp(peak - both) + vec2f(splits[at + element], splits[at + p.padded + 1u]) * exp(own - both);
    peak = both;
  }
  return sums.x / sums.y;
}

fn run(block: vec3u) {
  let place = place_of(block.y);
  if place.position < 0 { return; }
  let column = block.x * THREADS + thread;
  var value = 0.0;
  if column < p.width {
    value = merged(block.y, place, column / p.head_width, column % p.head_width);
    if p.gates_at != NONE { value *= sigmoid(input[block.y * p.input_stride + p.gates_at + column]); }
  }
  put(block.y, column, value);
}
