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

// For a wide or dilated filter, whose window does not fit in registers. The cache moves once all outputs are known.
template <class T, class Cached, class Output>
__device__ __forceinline__ void update_far(const UpdateParams& params, const T* x, T* y, int end, Cached cached,
                                           Output output) {
  const int length = params.state_length, seqlen = params.seqlen;
  const auto token = [&](int t) {  // negative in the cache
    return t < 0 ? static_cast<float>(cached(end + t + (end + t < 0 ? length : 0)))
                 : static_cast<float>(x[t * params.x.stride[2]]);
  };
#pragma unroll 1
  for (int t = 0; t < seqlen; ++t) {
    float window[kMaxWidth];
#pragma unroll
    for (int k = 0; k < kMaxWidth; ++k)
      window[k] = k < params.filter.width ? token(t - k * params.filter.dilation) : 0.f;
    y[t * params.y.stride[2]] = output(window);
  }
  if (params.positions) {
    for (int t = max(seqlen - length, 0); t < seqlen; ++t) cached((end + t) % length) = token(t);
  } else {
    for (int i = 0; i < length; ++i) cached(i) = token(i + seqlen - length);
  }
}

template <class T, class State, int kWidth>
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
  const auto output = [&](const Taps<T, 1, kWidth>& taps, const float (&window)[kWidth]) {
    float sum = taps.bias[0];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      if (k < params.filter.width) sum = fmaf(taps.back[0][k], window[k], sum);
    }
    return static_cast<T>(sum * sigmoid(silu_argument(params.filter, sum)));
  };

  const int length = params.state_length;
  const auto find_end = [&]() -> int {  // the newest token lies just before this place
    return params.positions ? (load_index(params.positions, row) % length + length) % length : length;
  };

  if constexpr (kWidth == kMaxWidth) {
    const Taps<T, 1, kWidth> taps(params.filter, channel);
    return update_far(params, x, y, find_end(), cached,
                      [&](const float (&window)[kWidth]) { return output(taps, window); });
  }

  if (params.shifts_a_pack) {
    using Cache = Pack<State, kUsualWidth>;
    const Cache old = Cache::load(state);
    const Taps<T, 1, kWidth> taps(params.filter, channel);
    const float shifted[] = {old[1], old[2], old[3], static_cast<float>(incoming)};
    Cache::of(shifted).store(state);
    *y = output(taps, {shifted[3], shifted[2], shifted[1], shifted[0]});
    return;
  }

  int end = find_end();
  State latest[kUsualWidth] = {};
#pragma unroll
  for (int k = 1; k < kUsualWidth; ++k) {
    if (k <= length) latest[k] = cached(end - k + (end < k ? length : 0));
  }
  const Taps<T, 1, kWidth> taps(params.filter, channel);
  if (!params.positions) {
    // What stays moves towards the front. Its last part is at hand already, and that is all of a usual cache.
    end = length - params.seqlen;
    for (int i = 0; i < end - (kUsualWidth - 1); ++i) cached(i) = cached(i + params.seqlen);
#pragma unroll
    for (int k = 1; k < kUsualWidth; ++k) {
      if (k <= end) cached(end - k) = latest[k];
    }
  }

  float window[kWidth];  // the token that many places back
#pragma unroll
  for (int k = 1; k < kUsualWidth; ++k) window[k] = static_cast<float>(latest[k]);
#pragma unroll 1
  for (int t = 0; t < params.seqlen; ++t, y += params.y.stride[2]) {
    window[0] = static_cast<float>(incoming);
    if (t + 1 < params.seqlen) incoming = *(x += params.x.stride[2]);
    *y = output(taps, window);
    if (end >= 0) cached(end) = static_cast<State>(window[0]);
    if (++end == length) end = 0;
#pragma unroll
    for (int k = kUsualWidth - 1; k > 0; --k) window[k] = window[k - 1];
  }
}

}  // namespace

cudaError_t launch_update(const UpdateParams& params, cudaStream_t stream) {
  if (params.seqlen == 0) return cudaSuccess;
  const bool is_usual = params.filter.width <= kUsualWidth && params.filter.dilation == 1;
  const void* kernel = kernel_for(params.x.element, [&]<class T>(T) {
    const auto with = [&]<class State>(State) {
      return is_usual ? conv_update<T, State, kUsualWidth> : conv_update<T, State, kMaxWidth>;
    };
    return params.state.element == Element::kFloat32 ? with(float{}) : with(T{});
  });
  const bool shifts_a_pack = params.seqlen == 1 && params.state_length == kUsualWidth && !params.positions &&
                             holds_packs(params.state, 2, kUsualWidth);
  const Grid grid{params.batch * ceil_div<int64_t>(params.channels, kThreads), kThreads};
  return launch(kernel, grid, KernelParams{params, shifts_a_pack}, stream);
}

}  // namespace mamba3::conv
