// A part of the vector that stands in for each token, or zeros.
// uses: columns step

fn write(token: u32, column: u32) {
  let index = place_of(token).stand_in;
  var value = 0.0;
  if p.input_stride > 0u && index != NONE { value = input[index * p.input_stride + p.start + column]; }
  if p.accumulates != 0u { add(token, column, value); } else { store(token, column, value); }
}
