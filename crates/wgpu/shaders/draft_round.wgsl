// Runs between a drafter's rounds, each of which makes one draft for each row that wants another. For
// one row, it draws the draft of the round before `p.round`, and sets out the place of this one.
// uses: step noise

const THREADS = 256u;

var<storage> logits: array<f32>;

fn run(block: vec3u) {
  let row = row_at(p.rows_at, block.y);
  var place = places[row.first_place];
  let wanted = select(0u, place.drafted, place.position >= 0);
  if p.round > 0u && p.round <= wanted {
    place.position += i32(p.round);
    // With the noise that the sampler will use there, a draft is right more often than its odds.
    let temperature = slots[place.slot].temperature;
    let key = noise_key(slots[place.slot].seed, u32(place.position));
    var best = UNRANKED;
    for (var token = thread; token < p.choices; token += THREADS) {
      best = better(best, fma(temperature, noise(key, token), logits[block.y * p.stride + token]), token);
    }
    place.token = min(best_of_all(best).token, p.choices - 1u);
    if thread == 0u { places[row.first_place + p.round].token = place.token; }
  }
  place.leads = 1u;
  place.output = block.y;
  if p.round >= wanted { place.position = -1; }
  if thread == 0u { places[p.first_place + block.y] = place; }
}
