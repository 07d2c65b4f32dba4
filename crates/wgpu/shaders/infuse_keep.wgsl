// Keeps the latest normalized shares for the slot's next row.
// uses: trail

const THREADS = 256u;

var<storage> input: array<f32>;

fn run(block: vec3u) {
  let place = place_of(block.y);
  let channel = block.x * THREADS + thread;
  let at = kept_at(block.y, place, channel);
  if place.position >= 0 && at != NONE { states[at] = input[block.y * p.input_stride + channel]; }
}
