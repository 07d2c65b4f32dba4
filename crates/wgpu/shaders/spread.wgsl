// Adds its share of a sublayer's result to each stream.
// uses: columns

var<storage> shares: array<f32>;

fn write(token: u32, column: u32) {
  let share = shares[token * (p.width / p.stream_width) + column / p.stream_width];
  add(token, column, share * input[token * p.input_stride + column % p.stream_width]);
}
