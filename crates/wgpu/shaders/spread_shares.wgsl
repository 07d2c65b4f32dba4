// How much of a sublayer's result one stream of one token gets.

const THREADS = 256u;

var<storage> input: array<f32>;
var<storage> shares: array<f32>;

fn run(block: vec3u) {
  let weights_at = p.weights_at + block.x * p.streams * p.stream_width;
  var logit = 0.0;
  for (var stream = 0u; stream < p.streams; stream++) {
    var sums = vec2f();
    for (var i = stream * p.stream_width + thread; i < (stream + 1u) * p.stream_width; i += THREADS) {
      let value = input[block.y * p.input_stride + i];
      sums = fma(vec2f(value), vec2f(value, constants[weights_at + i]), sums);
    }
    logit += norm_factor(sum_all(sums.x), p.stream_width, p.epsilon) * sum_all(sums.y);
  }
  if thread == 0u { shares[block.y * p.streams + block.x] = 2.0 * sigmoid(logit); }
}
