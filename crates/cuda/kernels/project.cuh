// What both projection kernels share. Shape: CODECS (one for each segment), GATE.
//
// A warp's job is one slice of the columns of one tile of 16 rows. It multiplies the slice's spans
// in order, and the slices' sums are added in order. The kernels differ only in which jobs share
// a block, so they give the same bits.
#pragma once
#include "activation.cuh"
#include "codec.cuh"
#include "copy.cuh"
#include "value.cuh"

template <class... Codecs> struct CodecList {
  static constexpr u32 COUNT = sizeof...(Codecs);

  static constexpr u32 largest_stage() {
    u32 bytes = 0;
    ((bytes = STAGE_BYTES<Codecs> > bytes ? STAGE_BYTES<Codecs> : bytes), ...);
    return bytes;
  }

  // Calls `use.operator()<Codec>()` with the codec at `index`.
  template <class Use> static INLINE void with(u32 index, Use use) {
    u32 i = 0;
    ((COUNT == 1 || index == i++ ? (use.template operator()<Codecs>(), true) : false) || ...);
  }
};
using Codecs = CodecList<CODECS>;
constexpr u32 RING_STAGE_BYTES = Codecs::largest_stage();

// Consecutive outputs whose weights have one encoding.
struct Segment {
  const u8* weights;
  const float* factors;  // For each row of each tile.
  const float* biases;   // Likewise, or null.
  u32 first_output, outputs;

  // A gated tile has eight outputs: their gate rows above their up rows.
  static constexpr u32 TILE_OUTPUTS = GATE::GATED ? 8 : 16;
  INLINE u32 tiles() const { return divide_up(outputs, TILE_OUTPUTS); }
};

struct Projection {
  Segment segments[Codecs::COUNT];
  Sink sink;

  // Splits each segment into groups of `size` tiles. Finds the segment that holds the group at
  // `index`, and makes `index` count from its start. The last segment takes what is past the end.
  INLINE u32 find_segment(u32& index, u32 size) const {
    u32 found = 0;
    UNROLL for (u32 i = 0; i + 1 < Codecs::COUNT; i++) {
      const u32 groups = divide_up(segments[i].tiles(), size);
      if (found == i && index >= groups) index -= groups, found++;
    }
    return found;
  }
};

// The spans of one slice. Slices start at multiples of `grain` spans.
struct Slice {
  u32 first, spans;

  INLINE Slice(u32 index, u32 slices, u32 all_spans, u32 grain) {
    const u32 grains = divide_up(all_spans, grain);
    first = index * grains / slices * grain;
    spans = min((index + 1) * grains / slices * grain, all_spans) - first;
  }
};

// One warp's weights on their way through its own ring in shared memory.
template <u32 WARPS> struct WeightStream {
  u8* ring;
  Barrier* filled;
  u32 stages, bytes_left = 0;
  Retention retention;
  const u8* next;

  INLINE WeightStream(u8* rings, u32 stages, Retention retention) : stages(stages), retention(retention) {
    __shared__ Barrier barriers[WARPS][MAX_STAGES];
    const u32 warp = warp_index();
    ring = rings + warp * stages * RING_STAGE_BYTES;
    filled = barriers[warp];
    if (lane_index() < stages) filled[lane_index()].start(BULK_ARRIVALS);
    fence_before_bulk_copies();
    __syncwarp();
  }

  template <class Codec> INLINE void prime(const Segment& segment, u32 tile, u32 all_spans, Slice slice) {
    next = segment.weights + u64(tile) * bytes_before<Codec>(all_spans) + bytes_before<Codec>(slice.first);
    bytes_left = bytes_before<Codec>(slice.spans);
    for (u32 stage = 0; stage < stages; stage++) request<Codec>(stage);
  }

  // Calls `use(span, fragments)` for each span, counted from the start of the slice.
  template <class Codec, class Use> INLINE void for_each_span(u32 spans, Use use) {
    Cursor cursor;
    for (u32 first = 0; first < spans; first += Codec::STAGE_SPANS, cursor.advance(stages)) {
      const u8* stage = ring + cursor.stage * RING_STAGE_BYTES;
      filled[cursor.stage].wait(cursor.parity);
      const Codec codec(stage);
      UNROLL for (u32 i = 0; i < Codec::STAGE_SPANS; i++) {
        if (i > 0 && Codec::HEADER_BYTES == 0 && first + i >= spans) break;
        Fragment fragments[4];
        codec.decode(stage + Codec::HEADER_BYTES + i * Codec::SPAN_BYTES, fragments);
        use(first + i, fragments);
      }
      __syncwarp();
      request<Codec>(cursor.stage);
    }
  }

 private:
  template <class Codec> INLINE void request(u32 stage) {
    const u32 bytes = min(bytes_left, STAGE_BYTES<Codec>);
    if (bytes > 0) copy_in_bulk(ring + stage * RING_STAGE_BYTES, next, bytes, filled[stage], retention);
    next += bytes;
    bytes_left -= bytes;
  }
};

// Takes a lane's sums for its two rows to the output.
struct Epilogue {
  float factor[2], bias[2];
  u32 output, end;

  // It reads only constants, so it can be made before the input is ready.
  INLINE Epilogue(const Segment& segment, u32 tile) {
    const u32 row = lane_index() / 4;
    UNROLL for (u32 half = 0; half < 2; half++) {
      const u32 index = tile * TILE_ROWS + 8 * half + row;
      factor[half] = __ldcg(segment.factors + index);
      bias[half] = segment.biases ? __ldcg(segment.biases + index) : 0.f;
    }
    output = segment.first_output + tile * Segment::TILE_OUTPUTS + row;
    end = segment.first_output + segment.outputs;
  }

  // The sums are for the eight tokens from `first_token` on.
  template <class Gate = GATE> INLINE void write(const Sink& sink, u32 first_token, const float (&sums)[4]) const {
    UNROLL for (u32 i = 0; i < 2; i++) {
      const u32 token = first_token + lane_index() % 4 * 2 + i;
      const float upper = fmaf(sums[i], factor[0] * (1.f / OPERAND_SCALE), bias[0]);
      const float lower = fmaf(sums[2 + i], factor[1] * (1.f / OPERAND_SCALE), bias[1]);
      if (token >= sink.tokens || output >= end) continue;
      if constexpr (Gate::GATED) {
        sink.put(token, output, Gate::apply(upper, lower));
      } else {
        sink.put(token, output, upper);
        if (output + 8 < end) sink.put(token, output + 8, lower);
      }
    }
  }
};

INLINE float4 to_vector(const float (&sums)[4]) { return {sums[0], sums[1], sums[2], sums[3]}; }
INLINE void add_slice(float (&sums)[4], float4 slice) { sums[0] += slice.x, sums[1] += slice.y, sums[2] += slice.z, sums[3] += slice.w; }
