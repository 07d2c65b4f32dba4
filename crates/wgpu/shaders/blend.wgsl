// The gated mean of the residual streams.
// uses: columns

var<storage> gates: array<f32>;

fn write(token: u32, column: u32) {
  var sum = 0.0;
  for (var stream = 0u; stream < p.streams; stream++) {
    let at = token * p.input_stride + stream * p.width + column;
    sum += sigmoid(gates[at]) * input[at];
  }
  store(token, column, sum / f32(p.streams));
}
