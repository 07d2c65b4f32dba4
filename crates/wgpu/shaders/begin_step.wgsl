// Fills in what only the slots know of each place.
// uses: step

const THREADS = 64u;

fn run(block: vec3u) {
  let index = block.x * THREADS + thread;
  if index >= p.tokens { return; }
  let place = places[index];
  if slots[place.slot].live == 0u {
    places[index].position = -1;
  } else if place.fed != 0u {
    let start = i32(slots[place.slot].position);
    let last = slots[place.slot].last;
    if start > place.last_start || last >= p.token_ids {
      slots[place.slot].fault = BAD_INDEX;
      places[index].position = -1;
    } else {
      if place.position == 0 { places[index].token = last; }
      places[index].position += start;
    }
  }
}
