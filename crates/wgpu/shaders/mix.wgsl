// Adds two scaled terms, each perhaps normalized. A workgroup has one run of one token.

const THREADS = 256u;

// The output may be either term.
var<storage> first: array<f32>;
var<storage> second: array<f32>;
var<storage> output: array<f32>;

fn term(value: f32, index: u32, norm_at: u32, factor: f32) -> f32 {
  if norm_at == NONE { return value; }
  return value * factor * constants[norm_at + index];
}

fn run(block: vec3u) {
  let start = block.y * p.stride + block.x * p.run;
  var squares = vec2f();
  for (var i = thread; i < p.run; i += THREADS) {
    let both = vec2f(first[start + i], second[start + i]);
    squares = fma(both, both, squares);
  }
  let first_factor = norm_factor(sum_all(squares.x), p.run, p.first_epsilon);
  let second_factor = norm_factor(sum_all(squares.y), p.run, p.second_epsilon);
  for (var i = thread; i < p.run; i += THREADS) {
    output[start + i] = p.first_scale * term(first[start + i], i, p.first_norm_at, first_factor)
      + p.second_scale * term(second[start + i], i, p.second_norm_at, second_factor);
  }
}
