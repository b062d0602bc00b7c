// The convolution over whole sequences, bound by memory: the forward moves x and y, the backward x, dy and dx.
//
//   a[t] = bias + sum over k of w[k] x[t - k]        da[t] = dy[t] activation'(a[t])
//   dx[t] = sum over k of w[k] da[t + k]             dw[k] = sum over t of da[t] x[t - k]
//
// A term across the start of a document, or beyond the width, is skipped and not multiplied by zero, so no NaN crosses.
#include "causal_conv/causal_conv.h"

#include <algorithm>

#include "causal_conv/layouts.cuh"
#include "causal_conv/taps.cuh"
#include "common/launch.h"

namespace mamba3::conv {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kPack = 2;  // 4 channels to a thread cost more in registers than they save in instructions
// These only cap the registers. Other numbers were not measured.
template <class Layout>
constexpr int kForwardBlocksPerSm = Layout::kWidth == kUsualWidth ? 5 : 4;
template <class Layout>
constexpr int kBackwardBlocksPerSm = Layout::kIsUsual                ? 4
                                     : Layout::kWidth == kUsualWidth ? 3
                                                                     : 2;

struct KernelParams : Params {
  Schedule schedule;
  unsigned warps;
};

// For `kCount` tokens from `at` on: which of the tokens behind it each one reads.
template <int kCount, int kWidth>
class Sight {
  static constexpr int kHalo = kWidth - 1;
  static_assert(kHalo + kCount < 32, "a bit for each token");

 public:
  template <class Place>
  __device__ __forceinline__ Sight(const Params& params, const Place& at) {
    const auto below = [&](int token) { return (1u << min(max(token - at.token, 0), kCount)) - 1; };
    uint32_t live = below(at.length(params)) & ~below(0), continues = ~0u;  // the latter starts kHalo tokens earlier
    if (params.seq_idx) {
      const auto id = [&](int i) {
        using Position = decltype(at.position(params, 0));
        const Position last = params.seqlen - 1;  // the history belongs to the document of the row's first token
        return load_index(params.seq_idx, at.row, min(max(at.position(params, at.token + i), Position{0}), last));
      };
      int64_t previous = id(-kHalo);
#pragma unroll 2
      for (int i = 1 - kHalo; i < kCount; ++i) {
        const int64_t current = id(i);
        continues ^= uint32_t{current != previous} << (kHalo + i);
        live &= ~(uint32_t{current < 0} << (kHalo + i) >> kHalo);
        previous = current;
      }
    }
    masks_[0] = live;
#pragma unroll
    for (int k = 1; k < kWidth; ++k)
      masks_[k] = k < params.filter.width ? masks_[k - 1] & continues >> (kHalo + 1 - k) : 0;
  }

  // With `back` 0: whether the token exists and is not padding.
  __device__ __forceinline__ bool operator()(int token, int back) const { return masks_[back] >> token & 1; }

 private:
  uint32_t masks_[kWidth];
};

// For the full width without documents. Tokens that do not exist need no mask either, since their dy reads as zero.
struct FullSight {
  template <class Place>
  __device__ __forceinline__ FullSight(const Params&, const Place&) {}
  __device__ __forceinline__ bool operator()(int, int) const { return true; }
};

__device__ __forceinline__ void add_if(bool wanted, float& sum, float a, float b) {
  const float added = fmaf(a, b, sum);
  sum = wanted ? added : sum;
}

template <class T, int kChannels, int kWidth, class Reader, class Sees>
__device__ __forceinline__ float convolve(const Taps<T, kChannels, kWidth>& taps, const Reader& x, const Sees& sees,
                                          int t, int c) {
  float sum = fmaf(taps.back[c][0], x(t, c), taps.bias[c]);
#pragma unroll
  for (int k = 1; k < kWidth; ++k) add_if(sees(t, k), sum, taps.back[c][k], x(t - k, c));
  return sum;
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm<Layout>)
    conv_forward(const __grid_constant__ KernelParams params) {
  constexpr int kChannels = Layout::kChannels, kTokens = Layout::kTokens, kWidth = Layout::kWidth, kHalo = kWidth - 1;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / 32;
  auto at = Layout::place(params, params.schedule, warp);
  if (warp >= params.warps || at.channel >= params.channels) return;
  const Taps<typename Layout::T, kChannels, kWidth> taps(params.filter, at.channel);

  for (int step = 0; step < params.schedule.steps && at.token < at.length(params);
       ++step, at.token += Layout::kWarpTokens) {
    const typename Layout::template Reader<kHalo, 0> x(params, params.x, at);
    const Sight<kTokens, kWidth> sees(params, at);
    typename Layout::Writer y;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float values[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float sum = convolve(taps, x, sees, t, c), value = sum * sigmoid(silu_argument(params.filter, sum));
        values[c] = sees(t, 0) ? value : 0.f;
      }
      y.put(t, values);
    }
    y.store(params, params.y, at);
  }
}

// It is nearly bound by instructions too, so the usual call has an instance without the masks.
template <class Layout, bool kMasked>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm<Layout>)
    conv_backward(const __grid_constant__ KernelParams params) {
  constexpr int kChannels = Layout::kChannels, kTokens = Layout::kTokens, kWidth = Layout::kWidth, kHalo = kWidth - 1;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / 32;
  auto at = Layout::place(params, params.schedule, warp);
  if (warp >= params.warps || at.channel >= params.channels) return;
  const Taps<typename Layout::T, kChannels, kWidth> taps(params.filter, at.channel);

  float sums[kWidth + 1][kChannels] = {};
  for (int step = 0; step < params.schedule.steps && at.token < at.length(params);
       ++step, at.token += Layout::kWarpTokens) {
    const typename Layout::template Reader<kHalo, kHalo> x(params, params.x, at);
    const typename Layout::template Reader<0, kHalo> dy(params, params.y, at);
    const std::conditional_t<kMasked, Sight<kTokens + kHalo, kWidth>, FullSight> sees(params, at);
    typename Layout::Writer writer;
    float dx[kTokens][kChannels];
#pragma unroll
    for (int t = 0; t < kTokens + kHalo; ++t) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float sloped = dy(t, c) * silu_slope(silu_argument(params.filter, convolve(taps, x, sees, t, c)));
        const float da = sees(t, 0) ? sloped : 0.f;
        if (t < kTokens) dx[t][c] = taps.back[c][0] * da, sums[kWidth][c] += da;
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          if (t < kTokens) add_if(sees(t, k), sums[k][c], da, x(t - k, c));
          if (k > 0 && t >= k && t - k < kTokens) add_if(sees(t, k), dx[t - k][c], taps.back[c][k], da);
        }
      }
      if (t >= kHalo) writer.put(t - kHalo, dx[t - kHalo]);
    }
    writer.store(params, params.dx, at);
  }

#pragma unroll
  for (int k = 0; k <= kWidth; ++k) {
    if (kMasked && k < kWidth && k >= params.filter.width) continue;
    const int plane = k == kWidth ? params.filter.width : k;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (Layout::sum_over_tokens(sums[k][c])) *params.sums.at(at.part, plane, at.channel + c) = sums[k][c];
    }
  }
}

int64_t count_lines(const Params& params) { return params.batch * params.filter.dilation; }

// Long spans read the filter and write its gradient less often; short ones fill the card. Tuned on an H100 with
// the cases of benchmarks/family.py.
template <class Layout>
Schedule schedule_for(const Params& params, bool backward, int sm_count) {
  constexpr int kLeastSteps = 2;
  const int64_t wanted_warps = sm_count * (backward ? 24 : 64);
  Schedule schedule{.steps = backward ? 16 : 4,
                    .lead = backward && params.x.history ? std::max(Layout::kTokens, Layout::kWidth) : 0,
                    .groups = ceil_div<int64_t>(params.channels, Layout::kWarpChannels)};
  const bool shifts = !params.channels_last && params.seqlen % Layout::kTokens != 0;
  const int tokens =
      ceil_div(params.seqlen, params.filter.dilation) + schedule.lead + (shifts ? Layout::kTokens - 1 : 0);
  const int tiles = ceil_div(tokens, Layout::kWarpTokens);
  while (schedule.steps > kLeastSteps &&
         count_lines(params) * schedule.groups * ceil_div(tiles, schedule.steps) < wanted_warps) {
    schedule.steps /= 2;
  }
  schedule.spans = ceil_div(tiles, schedule.steps);
  if (tiles > 0) schedule.steps = ceil_div(tiles, schedule.spans);
  return schedule;
}

struct Choice {
  const void* kernel;
  Schedule schedule;
};

template <bool kBackward, class Layout>
const void* instance(const Params& params) {
  if constexpr (kBackward) {
    const bool masked = params.seq_idx || params.filter.width < kUsualWidth;
    return reinterpret_cast<const void*>(masked ? conv_backward<Layout, true>
                                                : conv_backward<Layout, !Layout::kIsUsual>);
  } else {
    return reinterpret_cast<const void*>(conv_forward<Layout>);
  }
}

template <bool kBackward>
Choice choose(const Params& params, int sm_count) {
  Choice choice;
  const auto use = [&]<class Layout>(Layout) {
    choice.schedule = schedule_for<Layout>(params, kBackward, sm_count);
    return instance<kBackward, Layout>(params);
  };
  choice.kernel = kernel_for(params.x.tokens.element, [&]<class T>(T) {
    const bool is_wide = params.filter.width > kUsualWidth;
    if (!params.channels_last) return is_wide ? use(ChannelsFirst<T, kMaxWidth>{}) : use(ChannelsFirst<T>{});
    bool aligned = params.channels % kPack == 0;
    for (const Signal& signal : {params.x, params.y, params.dx}) {
      aligned &= holds_packs(signal.tokens, 1, kPack) && holds_packs(signal.history, 1, kPack);
    }
    if (!is_wide && params.filter.dilation == 1)
      return aligned ? use(ChannelsLast<T, kPack>{}) : use(ChannelsLast<T, 1>{});
    if (!aligned) return use(ChannelsLast<T, 1, kMaxWidth, true>{});
    return is_wide ? use(ChannelsLast<T, kPack, kMaxWidth, true>{}) : use(ChannelsLast<T, kPack, kUsualWidth, true>{});
  });
  return choice;
}

cudaError_t launch_choice(const Choice& choice, const Params& params, cudaStream_t stream) {
  const int64_t warps = count_lines(params) * choice.schedule.groups * choice.schedule.spans;
  if (warps > INT32_MAX) return cudaErrorInvalidConfiguration;
  const KernelParams kernel_params{params, choice.schedule, static_cast<unsigned>(warps)};
  return launch(choice.kernel, {ceil_div<int64_t>(warps, kWarps), kThreads}, kernel_params, stream);
}

}  // namespace

int64_t count_parts(const Params& params, int sm_count) {
  return count_lines(params) * choose<true>(params, sm_count).schedule.spans;
}

cudaError_t launch_forward(const Params& params, int sm_count, cudaStream_t stream) {
  return launch_choice(choose<false>(params, sm_count), params, stream);
}

cudaError_t launch_backward(const Params& params, int sm_count, cudaStream_t stream) {
  MAMBA3_TRY(launch_choice(choose<true>(params, sm_count), params, stream));
  return launch_sum_parts(params.sums, stream);
}

}  // namespace mamba3::conv
