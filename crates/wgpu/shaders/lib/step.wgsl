// A step and the slots. The program crate's `staging` describes these structs.

const NOT_FINITE = 1u;
const BAD_INDEX = 2u;
const NOTHING_ALLOWED = 3u;

struct Place {
  token: u32, position: i32, pages: vec2u, slot: u32, output: u32, stand_in: u32, fed: u32,
  last_start: i32, leads: u32, drafted: u32, ahead: u32, coordinates: vec3u, lag: u32,
}

struct Row { first_place: u32, places: u32, first_output: u32, outputs: u32 }
struct Output { place: u32, drafts: u32, scored: u32 }
struct Adjustment { token: u32, after: u32, bias: f32 }

struct Slot {
  seed: vec2u, live: u32, fault: u32, position: u32, last: u32, budget: u32, alternatives: u32,
  temperature: f32, top_p: f32, min_p: f32, top_k: u32,
  repetition_penalty: f32, frequency_penalty: f32, presence_penalty: f32,
  counted: u32, adjustment_count: u32, length: u32,
  end_tokens: array<u32, MAX_END_TOKENS>,
  adjustments: array<Adjustment, MAX_ADJUSTMENTS>,
}

// Two views of the step.
var<storage> places: array<Place>;
var<storage> step_words: array<u32>;
var<storage> slots: array<Slot>;

// That of a token of the pass.
fn place_of(token: u32) -> Place { return places[p.first_place + token]; }

// Whether the pass has a token this far from the one at `place`, in the same row.
fn is_in_row(token: u32, place: Place, distance: i32) -> bool {
  let other = u32(i32(token) + distance);
  return other < p.tokens && place_of(other).slot == place.slot;
}

fn row_at(start: u32, index: u32) -> Row {
  let at = start + 4u * index;
  return Row(step_words[at], step_words[at + 1u], step_words[at + 2u], step_words[at + 3u]);
}

fn output_at(start: u32, index: u32) -> Output {
  let at = start + 4u * index;
  return Output(step_words[at], step_words[at + 1u], step_words[at + 2u]);
}

// The page of `pool` that holds a position of the place's row.
fn page_of(place: Place, pool: u32, position: u32) -> u32 {
  return step_words[place.pages[pool] + position / PAGE_TOKENS];
}

fn coordinates_of(place: Place) -> vec3u {
  let plain = max(u32(place.position), place.lag) - place.lag;
  return select(place.coordinates, vec3u(plain), place.coordinates.x == NONE);
}

// Where a draft head's hidden state for a position is kept. A slot has room for those of one row.
fn kept_state(slot: u32, position: i32) -> u32 { return slot * (MAX_DRAFTS + 1u) + u32(position) % (MAX_DRAFTS + 1u); }
