// Keeps, for a draft head, the hidden states that a slot's next row may follow from.
// uses: columns step

fn write(token: u32, column: u32) {
  let place = place_of(token);
  if place.position >= 0 && (place.fed != 0u || !is_in_row(token, place, 1)) {
    store(kept_state(place.slot, place.position), column, input[token * p.input_stride + column]);
  }
}
