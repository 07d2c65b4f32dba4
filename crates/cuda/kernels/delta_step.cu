// DeltaNet for generated tokens, one position at a time. Blocks take the heads of the rows in
// turn. Two threads hold each row of a head's matrix in registers, while the next head's is fetched.
#include "copy.cuh"
#include "delta.cuh"
#include "sink.cuh"

constexpr u32 THREADS = 2 * PADDED_VALUE, TURNS = divide_up(CHANNELS, THREADS), QUADS = PADDED_KEY / 8;

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum)))); }

struct Recurrence {
  const u32 element = threadIdx.x / 32 * 16 + threadIdx.x % 16, part = threadIdx.x / 16 % 2;
  float4 matrix[QUADS];

  static INLINE float with_other_part(float x) { return x + __shfl_xor_sync(ALL_LANES, x, 16); }

  // The matrix leaves no registers for these.
  static INLINE Filter& filter(u32 turn) {
    __shared__ Filter filters[TURNS][THREADS];
    return filters[turn][threadIdx.x];
  }

  static INLINE u32 channel(u32 turn) { return min(turn * THREADS + threadIdx.x, CHANNELS - 1); }
  static INLINE bool owns(u32 turn) { return turn * THREADS + threadIdx.x < CHANNELS; }

  INLINE void load(const Layer& layer, u32 head, const State& state, bool is_new) {
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) matrix[quad] = is_new ? float4{} : state.matrix[2 * quad + part][element];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
      filter(turn).start(layer, head, channel(turn));
      UNROLL for (u32 i = 0; i < HISTORY; i++) filter(turn).history[i] = is_new ? 0.f : state.inputs[i][channel(turn)];
    }
  }

  INLINE void store(State& state) const {
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) state.matrix[2 * quad + part][element] = matrix[quad];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++)
      UNROLL for (u32 i = 0; i < HISTORY; i++)
        if (owns(turn)) state.inputs[i][channel(turn)] = filter(turn).history[i];
  }

  // Takes in one position, and returns what the matrix then recalls for its query, with the sum of
  // the squares of that over the head.
  INLINE float2 advance(const float (&inputs)[TURNS], float2 gates) {
    __shared__ float4 convolved[CHANNELS / 4];
    __shared__ float squares[THREADS / 32];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++)
      if (owns(turn)) reinterpret_cast<float*>(convolved)[channel(turn)] = filter(turn)(inputs[turn]);
    __syncthreads();

    const float4 *queries = convolved, *keys = convolved + KEY_CHANNEL / 4;
    float4 query = {}, key = {};
    if (lane_index() < PADDED_KEY / 4) query = queries[lane_index()], key = keys[lane_index()];
    const float query_scale = unit_factor(warp_reduce(dot(query, query, 0.f), Sum{})) * rsqrtf(KEY_WIDTH);
    const float key_scale = unit_factor(warp_reduce(dot(key, key, 0.f), Sum{}));
    float for_key[2] = {}, for_query[2] = {};
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) for_key[quad % 2] = dot(matrix[quad], keys[2 * quad + part], for_key[quad % 2]);

    const float decay = __expf(gates.y), value = reinterpret_cast<float*>(convolved)[VALUE_CHANNEL + element];
    const float change = (value - decay * key_scale * with_other_part(for_key[0] + for_key[1])) * gates.x * key_scale;
    // Without this the compiler keeps the keys from the first pass, and runs out of registers.
    __syncwarp();
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
      const float4 k = keys[2 * quad + part], m = matrix[quad];
      matrix[quad] = {fmaf(change, k.x, decay * m.x), fmaf(change, k.y, decay * m.y), fmaf(change, k.z, decay * m.z), fmaf(change, k.w, decay * m.w)};
      for_query[quad % 2] = dot(matrix[quad], queries[2 * quad + part], for_query[quad % 2]);
    }
    const float recalled = query_scale * with_other_part(for_query[0] + for_query[1]);

    squares[threadIdx.x / 32] = warp_reduce(part == 0 ? recalled * recalled : 0.f, Sum{});
    __syncthreads();
    float sum = 0.f;
    UNROLL for (float partial : squares) sum += partial;
    return {recalled, sum};
  }
};

// `accepted` of the drafts of the row before are folded in first.
INLINE void run_row(Recurrence& recurrence, const Layer& layer, const Sink& sink, const Place& place, u32 first_token, u32 head, int accepted) {
  State& state = layer.state(place.slot, head);
  const int certain = place.fed ? 1 : place.leads;
  const bool writes = recurrence.part == 0 && recurrence.element < VALUE_WIDTH;
  const float weight = writes ? layer.norm[recurrence.element] : 0.f;

  // Each token after the first is read while the one before it is taken in.
  float next_inputs[TURNS], next_gate;
  float2 next_gates;
  auto read = [&](int index) {
    const u32 token = first_token + index;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++)
      next_inputs[turn] = index < 0 ? __ldcg(&state.inputs[HISTORY + accepted + index][Recurrence::channel(turn)])
                                    : layer.read(token, recurrence.filter(turn).column);
    next_gate = layer.read(token, writes && index >= 0 ? GATES_AT + head * VALUE_WIDTH + recurrence.element : NONE);
    next_gates = index < 0 ? __ldcg(&state.draft_gates[accepted + index]) : layer.raw_gates(token, head);
  };

  NO_UNROLL for (int index = -accepted; index < int(place.leads); index++) {
    if (index == 0) await_input();
    if (index <= 0) read(index);
    const u32 token = first_token + index;
    float inputs[TURNS];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) inputs[turn] = next_inputs[turn];
    const float gate = next_gate;
    const float2 gates = index < 0 ? next_gates : layer.gates(next_gates, head);
    if (index >= 0 && index + 1 < int(place.leads)) read(index + 1);
    const float2 recalled = recurrence.advance(inputs, gates);

    if (index >= 0 && writes)
      sink.put(token, head * VALUE_WIDTH + recurrence.element, gated(gate, recalled.x * norm_factor(recalled.y, VALUE_WIDTH, layer.epsilon) * weight));
    if (index + 1 == certain) {
      recurrence.store(state);
      if (threadIdx.x == 0) state.settled = place.position + certain;
    } else if (index >= certain) {
      UNROLL for (u32 turn = 0; turn < TURNS; turn++)
        if (Recurrence::owns(turn)) state.inputs[HISTORY + index - certain][Recurrence::channel(turn)] = inputs[turn];
      if (threadIdx.x == 0) state.draft_gates[index - certain] = gates;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_step(const Layer layer, const Sink sink, const Place* places) {
  let_next_kernel_start();
  __shared__ Barrier filled;
  if (threadIdx.x == 0) filled.start(BULK_ARRIVALS);
  publish_shared_writes();
  __syncthreads();
  const u32 jobs = sink.tokens * VALUE_HEADS;
  // Only the first token of a row has work.
  auto first_busy = [&](u32 job) {
    while (job < jobs && (places[job / VALUE_HEADS].idle() || places[job / VALUE_HEADS].leads == 0)) job += gridDim.x;
    return job;
  };
  auto fetch = [&](u32 job) {
    constexpr u32 BYTES = sizeof(State::matrix) + 16 + HISTORY * CHANNELS * sizeof(float);
    if (job < jobs && warp_index() == 0)
      copy_in_bulk(arena, reinterpret_cast<u8*>(&layer.state(places[job / VALUE_HEADS].slot, job % VALUE_HEADS)), BYTES, filled, Retention::choose(false));
  };

  u32 job = first_busy(blockIdx.x);
  fetch(job);
  NO_UNROLL for (u32 parity = 0; job < jobs; parity ^= 1) {
    const u32 token = job / VALUE_HEADS, head = job % VALUE_HEADS;
    const Place& place = places[token];
    const State& fetched = *reinterpret_cast<const State*>(arena);
    job = first_busy(job + gridDim.x);
    filled.wait(parity);
    Recurrence recurrence;
    recurrence.load(layer, head, fetched, place.position == 0);
    const int accepted = place.position == 0 ? 0 : min(max(place.position - int(fetched.settled), 0), int(MAX_DRAFTS));
    __syncthreads();
    fetch(job);
    run_row(recurrence, layer, sink, place, token, head, accepted);
  }
  hold_place();
}
