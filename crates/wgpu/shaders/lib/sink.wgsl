// Writes a value both as floats and as an operand, which saves the next product a dispatch.
// uses: operand

var<storage> output: array<f32>;
var<workgroup> gathered: array<f32, THREADS>;

// Every thread calls it, for consecutive columns. Without a stride there are no floats.
fn put(token: u32, column: u32, value: f32) {
  if column < p.width && p.output_stride > 0u { output[token * p.output_stride + column] = value; }
  gathered[thread] = select(0.0, value, column < p.width);
  workgroupBarrier();
  let piece = (column - thread) / 16u + thread;
  if thread >= THREADS / 16u || piece >= 2u * divide_up(p.width, 32u) { return; }
  var values: mat4x4f;
  for (var i = 0u; i < 4u; i++) { // unrolled
    let at = 16u * thread + 4u * i;
    values[i] = vec4f(gathered[at], gathered[at + 1u], gathered[at + 2u], gathered[at + 3u]);
  }
  write_piece(token, piece, values);
}
