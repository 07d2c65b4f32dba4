// Adds the convolution of the shares to the streams. The grid is tokens by runs of channels.
// Shape: TAPS, DILATION.
//
// The first thread of a row and channel takes all the tokens that read the slot's trail, and then
// moves the trail on, so that nothing else touches it.
#include "activation.cuh"
#include "sink.cuh"
#include "trail.cuh"

extern "C" __global__ void
infuse_convolve(const Sink sink, const Trails<float> trails, const Place* places, const float* shares,
                const float* convolution) {
  let_next_kernel_start();
  const u32 token = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x;
  const Place place = places[token];
  if (channel >= trails.width || place.idle() || !place.leads && earlier_in_row(places + token, MEMORY) < MEMORY)
    return await_input();
  float taps[TAPS];
  UNROLL for (u32 i = 0; i < TAPS; i++) taps[i] = convolution[channel * TAPS + i];
  await_input();

  // Of the token this far from the thread's own.
  auto share = [&](int offset) {
    if (offset >= 0 || !place.leads) return __ldcg(shares + u64(token + offset) * sink.stride + channel);
    return place.position + offset < 0 ? 0.f : __ldcg(trails.at(place.slot, place.position + offset) + channel);
  };
  for (u32 index = 0; index < max(min(place.leads, MEMORY), 1); index++) {
    float sum = 0.f;
    UNROLL for (u32 i = 0; i < TAPS; i++) sum = fmaf(taps[i], share(index + i * DILATION - MEMORY), sum);
    sink.put(token + index, channel, damped(sum, sum));
  }
  for (u32 index = place.leads - min(place.leads, trails.LENGTH); index < place.leads; index++)
    trails.at(place.slot, place.position + index)[channel] = share(index);
}
