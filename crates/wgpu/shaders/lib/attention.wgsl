// What a token sees, and how that is split between workgroups. A head is padded to `p.padded`.
//
// For each page and key head, keys are halves by eight elements and then by position, and values are
// halves by four positions, then by two elements, and then by position.
// uses: step

// For each token, head and split: weighted values, their largest score, and the sum of their weights.
var<storage> splits: array<f32>;

// The first position, and the one after the last.
fn seen_by(place: Place) -> vec2u {
  let end = u32(place.position) + 1u;
  return vec2u(end - min(end, p.window), end + place.ahead * p.both_ways);
}

fn most_splits() -> u32 { return select(p.splits, 1u, p.is_prompt != 0u); }

// The pages in each split, and how many splits there are. They depend on the position alone.
fn split_pages(seen: vec2u) -> vec2u {
  let pages = divide_up(seen.y, PAGE_TOKENS) - seen.x / PAGE_TOKENS;
  let each = divide_up(pages, most_splits());
  return vec2u(each, divide_up(pages, each));
}

fn split_at(token: u32, head: u32, split: u32) -> u32 {
  return ((token * p.heads + head) * most_splits() + split) * (p.padded + 2u);
}
