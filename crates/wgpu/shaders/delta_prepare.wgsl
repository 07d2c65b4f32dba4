// Prepares one query, key or value head of one token.
// uses: delta

const THREADS = 64u;

// log(1 + exp(x)), by a series where the logarithm would lose its precision.
fn softplus(x: f32) -> f32 {
  let small = exp(-abs(x));
  return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.01);
}

fn run(block: vec3u) {
  let place = place_of(block.y);
  if place.position < 0 { return; }
  let is_value = block.x >= 2u * p.key_heads;
  let head = block.x - 2u * p.key_heads;
  let first = select(block.x * p.key_width, 2u * p.key_heads * p.key_width + head * p.value_width, is_value);
  let end = first + select(p.key_width, p.value_width, is_value);
  let start = block.y * prepared_size();
  var squares = 0.0;
  for (var channel = first + thread; channel < end; channel += THREADS) {
    let value = convolved(block.y, place, channel);
    prepared[start + channel] = value;
    squares = fma(value, value, squares);
  }
  if !is_value {
    let factor = inverseSqrt(sum_all(squares) + p.length_epsilon);
    for (var channel = first + thread; channel < end; channel += THREADS) { prepared[start + channel] *= factor; }
  } else if thread == 0u {
    let strength_at = block.y * p.input_stride + p.channels + p.value_heads * p.value_width + head;
    let stride = input[strength_at + p.value_heads] + constants[p.step_biases_at + head];
    prepared[start + p.channels + 2u * head] = sigmoid(input[strength_at]);
    prepared[start + p.channels + 2u * head + 1u] = exp(-constants[p.rates_at + head] * softplus(stride));
  }
}
