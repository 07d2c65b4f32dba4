// Joins each run of patches, by their mean or one after another.
// uses: columns

fn write(token: u32, column: u32) {
  let first = token * p.patches + column / p.input_width;
  let count = p.patches * p.input_width / p.width;
  var sum = 0.0;
  for (var row = first; row < first + count; row++) { sum += input[row * p.input_stride + column % p.input_width]; }
  store(token, column, sum / f32(count));
}
