// Fills in one row's drafts, as the program crate's `History::guess` defines them.
// uses: step

const THREADS = 256u;

var<storage> rings: array<u32>;

fn token_at(slot: u32, index: u32) -> u32 { return rings[slot * p.reach + index % p.reach]; }

fn run(block: vec3u) {
  let row = row_at(p.rows_at, block.y);
  let place = places[row.first_place];
  if place.position < 0 || place.drafted == 0u { return; }
  let end = slots[place.slot].length;
  let first = end - min(end, p.reach);
  // A match's length, above where what followed it starts.
  var best = end - 1u - first;
  for (var start = first + 1u + thread; start < end; start += THREADS) {
    var matched = 0u;
    while matched < min(p.longest_match, start - first)
      && token_at(place.slot, start - 1u - matched) == token_at(place.slot, end - 1u - matched) { matched++; }
    if matched > 0u { best = max(best, (matched << 24u) | (start - first)); }
  }
  let start = first + (max_all(best) & 0xffffffu);
  if thread < place.drafted {
    let guess = token_at(place.slot, start + thread % (end - start));
    places[row.first_place + 1u + thread].token = min(guess, p.token_ids - 1u);
  }
}
