// Looks up each token's row, or takes the vector that stands in for it from the input.
// uses: columns step table

fn write(token: u32, column: u32) {
  let place = place_of(token);
  let row = min(place.token, p.last_id);
  if p.input_stride > 0u && place.stand_in != NONE {
    store(token, column, input[place.stand_in * p.input_stride + column]);
  } else if holds(row) {
    store(token, column, element(row, column) * p.scale);
  }
}
