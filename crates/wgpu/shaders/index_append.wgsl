// Normalizes and turns one of an indexer's query heads, or keeps its raw key.
// uses: heads index

var<storage> queries: array<f32>;

fn run(block: vec3u) {
  let place = place_of(block.y);
  if place.position < 0 { return; }
  load_head(block.y * p.input_stride + p.start + block.x * p.head_width);
  if block.x < p.heads {
    normalize_head(p.norm_at, p.epsilon);
    let start = (block.y * p.heads + block.x) * p.head_width;
    for (var i = thread; i < p.head_width; i += THREADS) {
      queries[start + i] = turned(i, p.pairs, coordinates_of(place));
    }
    return;
  }
  let start = raw_key_at(place, u32(place.position));
  for (var i = thread; i < p.head_width; i += THREADS) { index[start + i] = head[i]; }
  if thread < 3u { index[start + p.head_width + thread] = f32(coordinates_of(place)[thread]); }
}
