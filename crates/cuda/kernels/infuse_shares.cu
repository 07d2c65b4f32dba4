// Adds each stream's share of a value to it, and leaves that share normalized for the convolution.
// The grid is tokens by streams. Shape: LEAST_AGREEMENT.
#include "activation.cuh"
#include "run.cuh"

struct Norms {
  // That of the keys times that of the streams.
  const float* agreement_weight;
  const float* share_weight;
  float key_epsilon, stream_epsilon, share_epsilon;
  u32 unused;
};

// `sink` is the streams, and `shares` has the same shape.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
infuse_shares(const Sink sink, const Norms norms, const float* input, float* shares, u32 input_stride) {
  let_next_kernel_start();
  const u32 token = blockIdx.x, first = blockIdx.y * RUN;
  const Run agreement_weight = Run::load(norms.agreement_weight + first);
  const Run share_weight = Run::load(norms.share_weight + first);
  await_input();
  input += u64(token) * input_stride;
  const Run key = Run::load(input + first), value = Run::load(input + gridDim.y * RUN);
  const Run stream = Run::load(reinterpret_cast<float*>(sink.data) + u64(token) * sink.stride + first);

  const Run weighted = Run::of([&](u32 i) { return key.x[i] * agreement_weight.x[i]; });
  float sums[] = {weighted.dot(stream), key.dot(key), stream.dot(stream), value.dot(value)};
  sum_over_block(sums);
  const float agreement = sums[0] * norm_factor(sums[1], RUN, norms.key_epsilon) *
                          norm_factor(sums[2], RUN, norms.stream_epsilon) * rsqrtf(RUN);
  const float size = fabsf(agreement) < LEAST_AGREEMENT && agreement != 0.f ? LEAST_AGREEMENT : fabsf(agreement);
  const float gate = damped(1.f, copysignf(sqrtf(size), agreement));

  const float factor = gate * norm_factor(gate * gate * sums[3], RUN, norms.share_epsilon);
  Run::of([&](u32 i) { return fmaf(gate, value.x[i], stream.x[i]); }).store(sink, token, first);
  const Run share = Run::of([&](u32 i) { return factor * value.x[i] * share_weight.x[i]; });
  share.store(shares + u64(token) * sink.stride + first);
}
