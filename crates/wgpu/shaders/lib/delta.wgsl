// What DeltaNet's shaders share. A prepared token is its convolved channels, with queries and keys of
// length one, and then each value head's write strength and decay.
//
// A slot's state is its trail, the position up to which its matrices have settled, the prepared drafts
// that came after, and the matrices. The next row folds in the drafts as far as they were accepted.
// uses: trail

var<storage> input: array<f32>;
var<storage> prepared: array<f32>;

fn prepared_size() -> u32 { return p.channels + 2u * p.value_heads; }
fn settled_at(slot: u32) -> u32 { return slot * p.state_size + trail_length() * p.channels; }
fn draft_at(slot: u32, draft: u32) -> u32 { return settled_at(slot) + 1u + draft * prepared_size(); }
fn matrices_at(slot: u32) -> u32 { return draft_at(slot, MAX_DRAFTS); }

// How many tokens of the row that the place leads are not drafts.
fn certain(place: Place) -> u32 { return select(place.leads, 1u, place.fed != 0u); }
