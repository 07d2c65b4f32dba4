// Finds, without a sort, the largest key such that it and those above it weigh at least as much as is
// wanted. Each round fixes a byte: all threads offer their keys, and then narrow the search. Weights
// are integers, so the order of additions does not matter. If there is too little, the key is zero.

const THREADS = 256u;

// At the end, `wanted` is the weight that is needed of the key itself.
struct Search { key: u32, wanted: u32, shift: i32 }

// The weight of each byte, and then that of each upper half of one.
var<workgroup> tallies: array<atomic<u32>, 256u + 16u>;

fn clear_tallies() {
  workgroupBarrier();
  for (var i = thread; i < 256u + 16u; i += THREADS) { atomicStore(&tallies[i], 0u); }
  workgroupBarrier();
}

fn start_search(wanted: u32) -> Search {
  clear_tallies();
  return Search(0u, wanted, 24);
}

fn is_open(search: Search) -> bool { return search.shift >= 0; }

fn offer(search: Search, key: u32, weight: u32) {
  let byte = (key ^ search.key) >> u32(search.shift);
  if byte < 256u && weight > 0u {
    atomicAdd(&tallies[byte], weight);
    atomicAdd(&tallies[256u + byte / 16u], weight);
  }
}

// Goes down 16 tallies. Returns the one at which enough is reached, and what is still wanted there.
fn descend(start: u32, wanted: u32) -> vec2u {
  var found = vec2u(15u, wanted);
  for (; found.x > 0u; found.x--) {
    let weight = atomicLoad(&tallies[start + found.x]);
    if weight >= found.y { break; }
    found.y -= weight;
  }
  return found;
}

fn narrowed(search: Search) -> Search {
  workgroupBarrier();
  let upper = descend(256u, search.wanted);
  let lower = descend(16u * upper.x, upper.y);
  clear_tallies();
  return Search(search.key | ((16u * upper.x + lower.x) << u32(search.shift)), lower.y, search.shift - 8);
}
