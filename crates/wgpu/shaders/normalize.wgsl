// A norm, perhaps centered and with a bias. A workgroup has one run of one token.

const THREADS = 256u;

var<storage> input: array<f32>;
var<storage> output: array<f32>;

fn run(block: vec3u) {
  let start = block.y * p.stride;
  let first = block.x * p.run + thread;
  let end = (block.x + 1u) * p.run;
  var mean = 0.0;
  if p.centered != 0u {
    for (var i = first; i < end; i += THREADS) { mean += input[start + i]; }
    mean = sum_all(mean) / f32(p.run);
  }
  var squares = 0.0;
  for (var i = first; i < end; i += THREADS) {
    let value = input[start + i] - mean;
    squares = fma(value, value, squares);
  }
  let factor = norm_factor(sum_all(squares), p.run, p.epsilon);
  for (var i = first; i < end; i += THREADS) {
    var value = (input[start + i] - mean) * factor * constants[p.norm_at + i];
    if p.bias_at != NONE { value += constants[p.bias_at + i]; }
    output[start + i] = value;
  }
}
