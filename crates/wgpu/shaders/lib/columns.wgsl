// A shader with one thread for each element of its output. It defines `write(token, column)`.

const THREADS = 256u;

var<storage> input: array<f32>;
var<storage> output: array<f32>;

fn run(block: vec3u) {
  let column = block.x * THREADS + thread;
  if column < p.width { write(block.y, column); }
}

fn store(token: u32, column: u32, value: f32) { output[token * p.output_stride + column] = value; }
fn add(token: u32, column: u32, value: f32) { output[token * p.output_stride + column] += value; }
