// Turns a token's value into an operand, through a norm if there is one.
// uses: operand

const THREADS = 256u;

var<storage> input: array<mat4x4f>;
var<storage> norms: array<mat4x4f>;

fn run(block: vec3u) {
  let pieces = 2u * divide_up(p.width, 32u);
  var factor = 1.0;
  if p.norm_at != NONE {
    var squares = 0.0;
    for (var piece = thread; piece < pieces; piece += THREADS) {
      let values = input[block.y * pieces + piece];
      for (var i = 0u; i < 4u; i++) { // unrolled
        squares = add_products(values[i], values[i], squares);
      }
    }
    factor = norm_factor(sum_all(squares), p.width, p.epsilon);
  }
  for (var piece = thread; piece < pieces; piece += THREADS) {
    var values = input[block.y * pieces + piece];
    if p.norm_at != NONE {
      let norm = norms[p.norm_at / 16u + piece];
      for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = values[i] * factor * norm[i];
      }
    }
    write_piece(block.y, piece, values);
  }
}
