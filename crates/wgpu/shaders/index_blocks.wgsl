// Makes the key of the block that a token completes.
// uses: heads index

fn run(block: vec3u) {
  let place = place_of(block.y);
  let end = u32(place.position + 1);
  if place.position < 0 || end % p.block != 0u { return; }
  let first = raw_key_at(place, end - p.block);
  for (var i = thread; i < p.head_width; i += THREADS) {
    var sum = 0.0;
    for (var position = 0u; position < p.block; position++) {
      sum += index[first + position * (p.head_width + 3u) + i];
    }
    head[i] = sum / f32(p.block);
  }
  normalize_head(p.norm_at, p.epsilon);
  let at = first + p.head_width;
  let coordinates = vec3u(vec3f(index[at], index[at + 1u], index[at + 2u]));
  let start = block_key_at(place, end / p.block - 1u);
  for (var i = thread; i < p.head_width; i += THREADS) {
    index[start + i * (PAGE_TOKENS / p.block)] = turned(i, p.pairs, coordinates);
  }
}
