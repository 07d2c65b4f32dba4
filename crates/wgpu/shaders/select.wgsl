// Moves each token that needs logits to the row of its output.
// uses: columns step

fn write(token: u32, column: u32) {
  let row = place_of(token).output;
  if row != NONE { store(row, column, input[token * p.input_stride + column]); }
}
