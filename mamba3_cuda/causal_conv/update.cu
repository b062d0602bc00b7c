// The convolution of a few new tokens against a cache, which moves on in place. A thread owns one channel of one row.
#include "causal_conv/taps.cuh"
#include "common/launch.h"
#include "common/pack.cuh"

namespace mamba3::conv {
namespace {

constexpr int kThreads = 128;

struct KernelParams : UpdateParams {
  bool shifts_a_pack;  // one token enters a cache of four, which is dense and aligned
};

template <class T, class State>
__global__ void __launch_bounds__(kThreads) conv_update(const __grid_constant__ KernelParams params) {
  const unsigned blocks_per_row = ceil_div<int64_t>(params.channels, kThreads);
  const int64_t row = blockIdx.x / blocks_per_row;
  const int64_t channel = int64_t{blockIdx.x % blocks_per_row} * kThreads + threadIdx.x;
  if (channel >= params.channels) return;
  const T* x = params.x.at<T>(row, channel);
  T* y = params.y.at<T>(row, channel);
  T incoming = *x;
  const int64_t slot = params.slots ? load_index(params.slots, row) : row;
  if (slot < 0 || slot >= params.rows) {
    for (int t = 0; t < params.seqlen; ++t) y[t * params.y.stride[2]] = static_cast<T>(0.f);
    return;
  }
  State* const state = params.state.at<State>(slot, channel);
  const auto cached = [&](int place) -> State& { return state[place * params.state.stride[2]]; };
  const auto output = [&](const Taps<T, 1>& taps, const float (&window)[kMaxWidth]) {
    float sum = taps.bias[0];
#pragma unroll
    for (int k = 0; k < kMaxWidth; ++k) {
      if (k < params.filter.width) sum = fmaf(taps.back[0][k], window[k], sum);
    }
    return static_cast<T>(sum * sigmoid(silu_argument(params.filter, sum)));
  };

  if (params.shifts_a_pack) {
    using Cache = Pack<State, kMaxWidth>;
    const Cache old = Cache::load(state);
    const Taps<T, 1> taps(params.filter, channel);
    const float shifted[] = {old[1], old[2], old[3], static_cast<float>(incoming)};
    Cache::of(shifted).store(state);
    *y = output(taps, {shifted[3], shifted[2], shifted[1], shifted[0]});
    return;
  }

  const int length = params.state_length;
  int end = length;  // the newest token lies just before this place
  if (params.positions) end = (load_index(params.positions, row) % length + length) % length;
  State latest[kMaxWidth] = {};
#pragma unroll
  for (int k = 1; k < kMaxWidth; ++k) {
    if (k <= length) latest[k] = cached(end - k + (end < k ? length : 0));
  }
  const Taps<T, 1> taps(params.filter, channel);
  if (!params.positions) {
    // What stays moves towards the front. Its last part is at hand already, and that is all of a usual cache.
    end = length - params.seqlen;
    for (int i = 0; i < end - (kMaxWidth - 1); ++i) cached(i) = cached(i + params.seqlen);
#pragma unroll
    for (int k = 1; k < kMaxWidth; ++k) {
      if (k <= end) cached(end - k) = latest[k];
    }
  }

  float window[kMaxWidth];  // the token that many places back
#pragma unroll
  for (int k = 1; k < kMaxWidth; ++k) window[k] = static_cast<float>(latest[k]);
#pragma unroll 1
  for (int t = 0; t < params.seqlen; ++t, y += params.y.stride[2]) {
    window[0] = static_cast<float>(incoming);
    if (t + 1 < params.seqlen) incoming = *(x += params.x.stride[2]);
    *y = output(taps, window);
    if (end >= 0) cached(end) = static_cast<State>(window[0]);
    if (++end == length) end = 0;
#pragma unroll
    for (int k = kMaxWidth - 1; k > 0; --k) window[k] = window[k - 1];
  }
}

}  // namespace

cudaError_t launch_update(const UpdateParams& params, cudaStream_t stream) {
  if (params.seqlen == 0) return cudaSuccess;
  const void* kernel = kernel_for(params.x.element, [&]<class T>(T) {
    return params.state.element == Element::kFloat32 ? conv_update<T, float> : conv_update<T, T>;
  });
  const bool shifts_a_pack = params.seqlen == 1 && params.state_length == kMaxWidth && !params.positions &&
                             holds_packs(params.state, 2, kMaxWidth);
  const Grid grid{params.batch * ceil_div<int64_t>(params.channels, kThreads), kThreads};
  return launch(kernel, grid, KernelParams{params, shifts_a_pack}, stream);
}

}  // namespace mamba3::conv
