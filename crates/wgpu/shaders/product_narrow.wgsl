// Multiplies up to TOKENS generated tokens by one read of the weights. A tile's units are dealt out
// to `p.splits` groups of four lanes, so each sum has one order whatever the number of tokens.
// uses: product

const THREADS = 256u;

var<private> words: array<vec4u, BITS>;
// In workgroup memory, so that the loop over tokens need not be unrolled.
var<workgroup> sums: array<vec4f, TOKENS * THREADS>;

fn code_word(index: u32) -> vec4u { return words[index]; }

// A unit is loaded while the one before it is multiplied.
fn load_unit(lane: Lane, unit: u32, end: u32) -> array<vec4u, BITS> {
  var loaded: array<vec4u, BITS>;
  if unit < end {
    for (var i = 0u; i < BITS; i++) { // unrolled
      loaded[i] = load_word(lane, unit, i);
    }
  }
  return loaded;
}

fn run(block: vec3u) {
  let job = job_at(block.y, TOKENS);
  if job.count == 0u { return; }
  let count = select(job.count, 1u, TOKENS == 1u);
  let rows = 4u * THREADS / p.splits;
  let tile = block.x * rows / 16u + thread / 4u / p.splits;
  let lane = Lane(job.matrix_at + tile * p.tile_size, thread % 4u);
  let units = select(0u, p.units, 16u * tile < p.rows);

  for (var token = 0u; token < count; token++) { sums[token * THREADS + thread] = vec4f(); }
  var unit = thread / 4u % p.splits;
  var next = load_unit(lane, unit, units);
  for (; unit < units; unit += p.splits) {
    words = next;
    next = load_unit(lane, unit + p.splits, units);
    var group = group_of(lane, 2u * unit);
    for (var piece = 0u; piece < 2u; piece++) { // unrolled
      if piece == 1u && GROUP == 16u { group = group_of(lane, 2u * unit + 1u); }
      let quad = 4u * piece;
      let columns = array(decode(quad), decode(quad + 1u), decode(quad + 2u), decode(quad + 3u));
      for (var token = 0u; token < count; token++) {
        let at = operand_of(job, token) + 5u * unit;
        let first = operand[at + 2u * piece];
        let second = operand[at + 2u * piece + 1u];
        let totals = bitcast<vec4f>(operand[at + 4u]);
        var product = add_columns(columns[0], from_halves(first.x, first.y), vec4f());
        product = add_columns(columns[1], from_halves(first.z, first.w), product);
        product = add_columns(columns[2], from_halves(second.x, second.y), product);
        product = add_columns(columns[3], from_halves(second.z, second.w), product);
        var sum = fma(product * group.scale, vec4f(totals[2u * piece]), sums[token * THREADS + thread]);
        if OFFSET != NO_OFFSET || ZERO > 0u { sum = fma(group.offset, vec4f(totals[2u * piece + 1u]), sum); }
        sums[token * THREADS + thread] = sum;
      }
    }
  }
  workgroupBarrier();

  for (var index = thread; index < count * rows; index += THREADS) {
    let token = index / rows;
    let row = index % rows;
    let start = token * THREADS + row / 16u * 4u * p.splits + row % 16u / 4u;
    var parts = vec4f();
    for (var at = start; at < start + 4u * p.splits; at += 16u) {
      parts += vec4f(sums[at][row % 4u], sums[at + 4u][row % 4u], sums[at + 8u][row % 4u], sums[at + 12u][row % 4u]);
    }
    finish(job, token, block.x * rows + row, add_products(parts, vec4f(1.0), 0.0));
  }
}
