// Summarises logits, one warp a cell. The grid is groups of cells by outputs. Shape: WARPS.
#include "sample.cuh"

constexpr u32 BLOCK_TOKENS = WARPS * CELL_TOKENS, TURNS = CELL_TOKENS / 32;

// What the slot would have counted by an output, had it accepted the drafts before it.
struct History {
  const u32* counts;
  const Place* last;
  u32 drafts;

  INLINE u32 operator()(u32 token) const {
    u32 count = counts[token];
    NO_UNROLL for (u32 i = 0; i < drafts; i++) count += (last - i)->token == token;
    return count;
  }
};

INLINE float penalized(float logit, u32 seen, const Slot& slot) {
  if (seen == 0) return logit;
  logit = logit > 0.f ? __fdividef(logit, slot.repetition_penalty) : logit * slot.repetition_penalty;
  const u32 count = seen & ~IN_PROMPT;
  return count > 0 ? logit - (count * slot.frequency_penalty + slot.presence_penalty) : logit;
}

// Spreads the slot's biases and bans over the block's tokens. Called by the whole block.
INLINE void spread_adjustments(float (&biases)[BLOCK_TOKENS], const Slot& slot, History history) {
  NO_UNROLL for (u32 i = threadIdx.x; i < BLOCK_TOKENS; i += blockDim.x) biases[i] = 0.f;
  __syncthreads();
  NO_UNROLL for (u32 i = threadIdx.x; i < slot.adjustment_count; i += blockDim.x) {
    const Adjustment adjustment = slot.adjustments[i];
    if (adjustment.token / BLOCK_TOKENS != blockIdx.x) continue;
    // A token has at most one finite bias, so the order of these does not matter.
    if (adjustment.after == NONE || (history(adjustment.after) & ~IN_PROMPT)) atomicAdd(&biases[adjustment.token % BLOCK_TOKENS], adjustment.bias);
  }
  __syncthreads();
}

// `masks` is null, or has for each output a word that says whether it is masked, and then its bits.
extern "C" __global__ void __launch_bounds__(WARPS * 32) sample_cells(const Sampler sampler, const u32* masks, u32 mask_stride) {
  let_next_kernel_start();
  const Output output = sampler.outputs[blockIdx.y];
  const Place place = sampler.places[output.place];
  if (place.idle()) return await_input();
  const Slot& slot = sampler.slots[place.slot];
  const History history{sampler.counts + u64(place.slot) * sampler.vocabulary, sampler.places + output.place, output.drafts};
  __shared__ float biases[BLOCK_TOKENS];
  const bool adjusted = slot.adjustment_count > 0, counted = slot.counted, keeps_scores = has_cut_offs(slot);
  if (adjusted) spread_adjustments(biases, slot, history);

  const u32 cell = blockIdx.x * WARPS + warp_index();
  auto token = [&](u32 turn) { return cell * CELL_TOKENS + 32 * turn + lane_index(); };
  const float temperature = slot.temperature;
  const Noise noise(slot.seed, place.position + 1);
  float noises[TURNS] = {};
  if (temperature > 0.f && !keeps_scores)
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) noises[turn] = noise(token(turn));
  u32 allowed = ~0u;
  if (masks && masks[blockIdx.y * mask_stride] && lane_index() < TURNS && cell < sampler.cell_count())
    allowed = masks[blockIdx.y * mask_stride + 1 + cell * TURNS + lane_index()];

  await_input();
  if (cell >= sampler.cell_count()) return;
  const u64 row = u64(blockIdx.y) * sampler.stride;
  float logits[TURNS], scores[TURNS], largest_logit = -INFINITY, largest_score = -INFINITY, damage = 0.f;
  UNROLL for (u32 turn = 0; turn < TURNS; turn++)
    logits[turn] = token(turn) < sampler.vocabulary ? __ldcg(sampler.logits + row + token(turn)) : -INFINITY;
  UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
    const bool is_allowed = __shfl_sync(ALL_LANES, allowed, turn) >> lane_index() & 1;
    float score = logits[turn];
    if (token(turn) < sampler.vocabulary) {
      damage += score - score;
      if (counted) score = penalized(score, history(token(turn)), slot);
      if (adjusted) score += biases[token(turn) % BLOCK_TOKENS];
      if (!is_allowed) score = -INFINITY;
      if (keeps_scores) sampler.scores[row + token(turn)] = score;
    }
    scores[turn] = score;
    largest_logit = fmaxf(largest_logit, logits[turn]);
    largest_score = fmaxf(largest_score, score);
  }
  largest_logit = warp_reduce(largest_logit, Max{});
  largest_score = warp_reduce(largest_score, Max{});

  const float coldness = temperature > 0.f ? 1.f / temperature : 1.f;
  float logit_mass = damage, score_mass = 0.f;
  u64 drawn = 0;
  UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
    const float tempered = scores[turn] == -INFINITY ? -INFINITY : (scores[turn] - largest_score) * coldness;
    logit_mass += __expf(logits[turn] - largest_logit);
    score_mass += __expf(tempered);
    drawn = max(drawn, rank(tempered + noises[turn], token(turn)));
  }
  logit_mass = warp_reduce(logit_mass, Sum{});
  score_mass = warp_reduce(score_mass, Sum{});
  drawn = warp_reduce(drawn, Max{});
  if (lane_index() == 0)
    sampler.cells[blockIdx.y * sampler.cell_count() + cell] = {largest_logit, logit_mass, largest_score, score_mass, ranked_number(drawn), ranked_token(drawn)};
}
