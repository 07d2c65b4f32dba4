// Scores and summarises one cell of one output in each thread.
// uses: sample

const THREADS = 64u;

// For each output, a word that says whether it is masked, and then its bits.
var<storage> masks: array<u32>;

// What the slot would have counted by an output, had it accepted the drafts before it.
fn count_of(slot: u32, output: Output, token: u32) -> u32 {
  var count = counts[slot * p.vocabulary + token];
  for (var i = 0u; i < output.drafts; i++) { count += u32(places[output.place - i].token == token); }
  return count;
}

fn penalized(logit: f32, slot: u32, seen: u32) -> f32 {
  if seen == 0u { return logit; }
  let penalty = slots[slot].repetition_penalty;
  let count = seen & ~IN_PROMPT;
  let repeats = select(0.0, f32(count) * slots[slot].frequency_penalty + slots[slot].presence_penalty, count > 0u);
  return select(logit * penalty, logit / penalty, logit > 0.0) - repeats;
}

fn run(block: vec3u) {
  let cell = block.x * THREADS + thread;
  let output = output_at(p.outputs_at, block.y);
  let place = places[output.place];
  if place.position < 0 || cell >= cell_count() { return; }
  let slot = place.slot;
  let start = logits_at(block.y);
  let mask_at = block.y * (cell_count() + 1u);
  var allowed = NONE;
  if p.is_masked != 0u && masks[mask_at] != 0u { allowed = masks[mask_at + 1u + cell]; }

  let is_counted = slots[slot].counted != 0u;
  for (var token = 32u * cell; token < cell_end(cell); token++) {
    var score = logits[start + token];
    if is_counted { score = penalized(score, slot, count_of(slot, output, token)); }
    scores[start + token] = score;
  }
  for (var i = 0u; i < slots[slot].adjustment_count; i++) {
    let adjustment = slots[slot].adjustments[i];
    if adjustment.token / 32u != cell { continue; }
    if is_finite(adjustment.bias) {
      scores[start + adjustment.token] += adjustment.bias;
    } else if adjustment.after == NONE || (count_of(slot, output, adjustment.after) & ~IN_PROMPT) > 0u {
      allowed &= ~(1u << (adjustment.token % 32u));
    }
  }

  var summary = Cell(vec2f(LOWEST), vec2f(), UNRANKED);
  var is_damaged = false;
  for (var token = 32u * cell; token < cell_end(cell); token++) {
    if extractBits(allowed, token % 32u, 1u) == 0u { scores[start + token] = LOWEST; }
    summary.peaks = max(summary.peaks, vec2f(logits[start + token], scores[start + token]));
    is_damaged |= !is_finite(logits[start + token]);
  }
  let key = noise_key(slots[slot].seed, u32(place.position) + 1u);
  let is_noisy = slots[slot].temperature > 0.0;
  let coldness = coldness_of(slot);
  for (var token = 32u * cell; token < cell_end(cell); token++) {
    summary.masses.x += exp(logits[start + token] - summary.peaks.x);
    let score = scores[start + token];
    if score == LOWEST { continue; }
    let tempered = (score - summary.peaks.y) * coldness;
    summary.masses.y += exp(tempered);
    summary.drawn = better(summary.drawn, tempered + select(0.0, noise(key, token), is_noisy), token);
  }
  summary.masses.x = spoiled(summary.masses.x, is_damaged);
  cells[block.y * cell_count() + cell] = summary;
}
