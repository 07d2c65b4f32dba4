// What the sampler's shaders share. The vocabulary is cut into cells of 32 tokens, which the first
// summarises all over the device, so that the second reads only the few that matter.
// uses: step noise

const IN_PROMPT = 0x80000000u;

// A logit is the model's. A score is a logit after penalties, biases, bans and the mask.
struct Cell {
  // The largest logit and score, and the mass of each relative to that.
  peaks: vec2f,
  masses: vec2f,
  // The cell's own draw, with its tempered and noisy score relative to the largest.
  drawn: Ranked,
}

var<storage> logits: array<f32>;
var<storage> scores: array<f32>;
var<storage> cells: array<Cell>;
// For each slot and token: IN_PROMPT, plus how often it is in the reply.
var<storage> counts: array<u32>;
// The rows' entries, and then those of the outputs. An output's spare word is its fault.
var<storage> log_entries: array<vec2u>;

fn token_log_at(output: u32) -> u32 { return p.tokens_at + output * (2u + MAX_ALTERNATIVES); }
fn cell_count() -> u32 { return divide_up(p.vocabulary, 32u); }
fn cell_end(cell: u32) -> u32 { return min(32u * cell + 32u, p.vocabulary); }
fn logits_at(output: u32) -> u32 { return output * 32u * cell_count(); }

fn has_cut_offs(slot: u32) -> bool {
  return slots[slot].temperature > 0.0
    && (slots[slot].top_k > 0u || slots[slot].top_p < 1.0 || slots[slot].min_p > 0.0);
}

fn coldness_of(slot: u32) -> f32 { return 1.0 / select(1.0, slots[slot].temperature, slots[slot].temperature > 0.0); }
