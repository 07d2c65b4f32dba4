// Copies one op's recurrent state between two holders in the same buffer.

const THREADS = 256u;

var<storage> states: array<vec4u>;

fn run(block: vec3u) {
  let index = block.y * THREADS + thread;
  if index < p.size { states[p.receiver * p.size + index] = states[p.source * p.size + index]; }
}
