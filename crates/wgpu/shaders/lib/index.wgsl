// An indexer's share of a page, in f32 so that rounding seldom changes a choice: each position's raw
// key and coordinates, and then the keys of whole blocks, by element.
// uses: step

var<storage> index: array<f32>;

fn index_page(place: Place, position: u32) -> u32 {
  return page_of(place, 0u, position) * PAGE_TOKENS / p.block * (p.block * (p.head_width + 3u) + p.head_width);
}

fn raw_key_at(place: Place, position: u32) -> u32 {
  return index_page(place, position) + position % PAGE_TOKENS * (p.head_width + 3u);
}

// Its elements are as far apart as a page has blocks.
fn block_key_at(place: Place, block: u32) -> u32 {
  return index_page(place, block * p.block) + PAGE_TOKENS * (p.head_width + 3u) + block % (PAGE_TOKENS / p.block);
}
