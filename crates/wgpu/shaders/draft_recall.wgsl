// Gives a token of a draft head's pass the hidden state of the position before it, normalized.
//
// With `p.follows`, the input has the model's states for the same places, and the state before a row
// has been kept. Otherwise it has the state before each place, from the head's last round.
// uses: step

const THREADS = 256u;

var<storage> input: array<f32>;
var<storage> kept: array<f32>;
var<storage> output: array<f32>;

fn state(token: u32, place: Place, column: u32) -> f32 {
  if p.follows != 0u && place.leads > 0u {
    return kept[kept_state(place.slot, place.position - 1) * p.stride + column];
  }
  return input[(token - p.follows) * p.stride + column];
}

fn run(block: vec3u) {
  let place = place_of(block.y);
  if place.position < 0 { return; }
  var squares = 0.0;
  for (var i = thread; i < p.width; i += THREADS) {
    let value = state(block.y, place, i);
    squares = fma(value, value, squares);
  }
  let factor = norm_factor(sum_all(squares), p.width, p.epsilon);
  for (var i = thread; i < p.width; i += THREADS) {
    var value = state(block.y, place, i);
    if p.norm_at != NONE { value = value * factor * constants[p.norm_at + i]; }
    output[block.y * p.stride + i] = value;
  }
}
