// Adds the convolution of the normalized shares to the streams.
// uses: columns trail

fn write(token: u32, column: u32) {
  let place = place_of(token);
  if place.position >= 0 { add(token, column, convolved(token, place, column)); }
}
