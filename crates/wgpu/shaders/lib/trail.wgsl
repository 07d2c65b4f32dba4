// A causal convolution over the shader's `input`. Each slot keeps its latest inputs in a ring by
// position, which is long enough that rejected drafts overwrite nothing that is still needed.
// uses: step

var<storage> states: array<f32>;

fn trail_length() -> u32 { return (p.taps - 1u) * p.dilation + 1u + MAX_DRAFTS; }

fn in_trail(slot: u32, position: u32, channel: u32) -> u32 {
  return slot * p.state_size + position % trail_length() * p.channels + channel;
}

// Through SiLU.
fn convolved(token: u32, place: Place, channel: u32) -> f32 {
  var sum = 0.0;
  for (var tap = 0u; tap < p.taps; tap++) {
    let back = (p.taps - 1u - tap) * p.dilation;
    var value = 0.0;
    if is_in_row(token, place, -i32(back)) {
      value = input[(token - back) * p.input_stride + channel];
    } else if back <= u32(place.position) {
      value = states[in_trail(place.slot, u32(place.position) - back, channel)];
    }
    sum = fma(constants[p.taps_at + channel * p.taps + tap], value, sum);
  }
  return sum * sigmoid(sum);
}

// Where a later dispatch keeps an input, or NONE if the row goes on to overwrite it.
fn kept_at(token: u32, place: Place, channel: u32) -> u32 {
  let is_kept = channel < p.channels && !is_in_row(token, place, i32(trail_length()));
  return select(NONE, in_trail(place.slot, u32(place.position), channel), is_kept);
}
