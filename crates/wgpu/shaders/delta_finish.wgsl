// Normalizes and gates what was recalled, and keeps what the slot's next row needs besides its
// matrices. It has a thread for each element of a prepared token.
// uses: delta sink

const THREADS = 256u;

var<storage> recalled: array<f32>;

fn keep(token: u32, place: Place, column: u32) {
  let at = kept_at(token, place, column);
  if at != NONE { states[at] = input[token * p.input_stride + column]; }
  if place.leads > 0u && column == 0u { states[settled_at(place.slot)] = f32(u32(place.position) + certain(place)); }
  if place.leads == 0u && place.fed != 0u && column < prepared_size() {
    var draft = 0u;
    while place_of(token - 1u - draft).leads == 0u { draft++; }
    states[draft_at(place.slot, draft) + column] = prepared[token * prepared_size() + column];
  }
}

fn run(block: vec3u) {
  let place = place_of(block.y);
  if place.position < 0 { return; }
  let column = block.x * THREADS + thread;
  keep(block.y, place, column);
  var value = 0.0;
  if column < p.width {
    let element = column % p.value_width;
    let start = block.y * p.width + column - element;
    var squares = 0.0;
    for (var i = start; i < start + p.value_width; i++) { squares = fma(recalled[i], recalled[i], squares); }
    let gate = input[block.y * p.input_stride + p.channels + column];
    value = recalled[start + element] * norm_factor(squares, p.value_width, p.epsilon) * constants[p.norm_at + element];
    value *= sigmoid(gate) * select(gate, 1.0, p.sigmoid_gate != 0u);
  }
  put(block.y, column, value);
}
