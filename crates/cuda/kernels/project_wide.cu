// A projection of many tokens. Shape: TOKENS (a block), MAX_WARPS, PIECE_SPANS.
//
// A block multiplies one slice of several tiles by one block of tokens, which its warps share.
#include "project.cuh"
#include "sorting.cuh"

constexpr u32 GROUPS = TOKENS / 8, PANEL_BYTES = TOKENS * PANEL_ROW_BYTES;

// Multiplies as many quarters of a large block as hold its `used` groups of tokens.
template <u32 COUNT = GROUPS> INLINE void multiply_span(float (&sums)[GROUPS][4], u32 used, const Fragment (&fragments)[4], u32 panel) {
  if constexpr (GROUPS >= 8 && COUNT > GROUPS / 4)
    if (used <= COUNT - GROUPS / 4) return multiply_span<COUNT - GROUPS / 4>(sums, used, fragments, panel);
  auto& first = reinterpret_cast<float(&)[COUNT][4]>(sums);
  GroupUnit::begin();
  UNROLL for (int step = 0; step < 4; step++) GroupUnit::multiply(first, fragments[step], panel, PANEL_GROUP_BYTES, 16 * step);
  GroupUnit::finish(first);
}

// Where the sums of a job's slices meet.
struct Meeting {
  float4* partials;
  u32* arrivals;

  // For the warp that comes last, it is true and adds up all slices in order.
  INLINE bool gather(float (&sums)[GROUPS][4], u32 used, u32 job, u32 own_slice, u32 slices) const {
    auto partial = [&](u32 slice, u32 group) { return partials + ((job * slices + slice) * GROUPS + group) * 32 + lane_index(); };
    UNROLL for (u32 group = 0; group < GROUPS; group++)
      if (group < used) __stcg(partial(own_slice, group), to_vector(sums[group]));
    __syncwarp();
    if (!__any_sync(ALL_LANES, lane_index() == 0 && arrives_last(arrivals + job, slices))) return false;
    __syncwarp();

    // As many slices at a time as there are registers for.
    constexpr u32 BATCH = GROUPS >= 8 ? divide_up(16, GROUPS) : 4 / divide_up(GROUPS, 2);
    UNROLL for (auto& group : sums) group[0] = group[1] = group[2] = group[3] = 0.f;
    NO_UNROLL for (u32 first = 0; first < slices; first += BATCH) {
      float4 batch[BATCH][GROUPS];
      UNROLL for (u32 i = 0; i < BATCH; i++)
        UNROLL for (u32 group = 0; group < GROUPS; group++) batch[i][group] = first + i < slices && (GROUPS <= 8 || group < used) ? __ldcg(partial(first + i, group)) : float4{};
      UNROLL for (u32 i = 0; i < BATCH; i++)
        UNROLL for (u32 group = 0; group < GROUPS; group++) add_slice(sums[group], batch[i][group]);
    }
    return true;
  }
};

// Blocks that run at the same time take a band of this many blocks of tokens, which stay in the
// cache while the weights go by.
constexpr u32 BAND = 2048 / TOKENS;

// When a product needs the kernel before it to have ended. `ops/product.rs` describes them.
enum Waits : u32 { FOR_SORTING, FOR_INPUT, FOR_INPUT_ON_BEHALF, FOR_NOTHING };

// If `sorted` is set, each block of tokens is for one expert.
extern "C" __global__ void __launch_bounds__(MAX_WARPS * 32, TOKENS <= 32 ? 2 : 1)
project_wide(const __grid_constant__ Projection projection, const u8* operand, Sorted* sorted, const Meeting meeting, Waits waits,
             u32 groups, u32 slices, u32 spans, u32 grain, u32 weight_stages, u32 input_stages) {
  if (waits == FOR_SORTING) await_input();
  if (waits != FOR_INPUT_ON_BEHALF) let_next_kernel_start();
  const u32 warps = blockDim.x / 32, token_blocks = divide_up(projection.sink.tokens, TOKENS);
  const u32 patch = blockIdx.x % (token_blocks * groups), own_slice = blockIdx.x / (token_blocks * groups);
  if (own_slice >= slices) return hold_place();
  // Experts share no weights, so there a band is one block.
  const u32 band = sorted ? 1 : BAND, first_block = patch / (band * groups) * band, band_blocks = min(band, token_blocks - first_block);
  const u32 token_block = first_block + patch % (band * groups) % band_blocks;
  u32 group = patch % (band * groups) / band_blocks, expert = 0;
  Sink sink = projection.sink;
  sink.block = TOKENS;
  if (sorted) {
    const uint2 block = __ldcg(&sorted->blocks()[token_block]);
    if (token_block >= __ldcg(&sorted->block_count)) return;
    expert = __shfl_sync(ALL_LANES, block.x, 0), sink.tokens = block.y;
  }

  const u32 which = projection.find_segment(group, warps), own_tile = group * warps + warp_index();
  // Warps past the end repeat the last tile, because their group multiplies together.
  const Job job{projection, which, expert, min(own_tile, projection.segments[which].tiles() - 1), Slice(spans, own_slice, slices, grain)};
  const Epilogue epilogue(job);
  const u8* panels = operand + u64(token_block * spans + job.slice.first) * PANEL_BYTES;
  auto input = block_ring(arena, input_stages, PIECE_SPANS * PANEL_BYTES, divide_up(job.slice.spans, PIECE_SPANS), [&](u32 piece, u8* to, Barrier& done) {
    const u32 first = piece * PIECE_SPANS;
    copy_in_bulk(to, panels + first * PANEL_BYTES, min(PIECE_SPANS, job.slice.spans - first) * PANEL_BYTES, done, Retention::choose(true));
  });
  const bool read_again = sorted ? TOKENS > 8 : token_blocks > 1;
  WeightStream<MAX_WARPS> weights(arena + input_stages * PIECE_SPANS * PANEL_BYTES, weight_stages, Retention::choose(read_again));
  const bool has_input = waits == FOR_SORTING || waits == FOR_NOTHING;
  if (has_input) input.prime();
  weights.prime(job, !has_input && !sorted && TOKENS <= 64);
  if (!has_input) await_input(), input.prime();
  let_next_kernel_start();

  float sums[GROUPS][4] = {};
  const u32 used = min(divide_up(sink.tokens - token_block * TOKENS, 8), GROUPS);
  u32 piece = 0;
  Fragment span_fragments[4];
  weights.for_each_fragment(job, [&](u32 span, int step, const Fragment& fragment) {
    UNROLL for (int i = 0; i < 4; i++) span_fragments[step][i] = fragment[i];
    if (step < 3) return;
    if (span % PIECE_SPANS == 0) piece = input.acquire();
    multiply_span(sums, used, span_fragments, piece + span % PIECE_SPANS * PANEL_BYTES);
    if (span % PIECE_SPANS == PIECE_SPANS - 1) input.release();
  });

  // This keeps the chain of dependencies whole.
  if (blockIdx.x == 0) await_input();
  if (own_tile != job.tile || (slices > 1 && !meeting.gather(sums, used, patch * warps + warp_index(), own_slice, slices))) return;
  UNROLL for (u32 group = 0; group < GROUPS; group++) epilogue.write(sink, token_block * TOKENS + 8 * group, sums[group]);
}
