// The filters of neighbouring channels, in registers.
#pragma once

#include "causal_conv/causal_conv.h"
#include "common/activations.cuh"

namespace mamba3::conv {

template <class T, int kChannels, int kWidth>
struct Taps {
  float back[kChannels][kWidth];  // the weight of the token that many places back; meaningless beyond the width
  float bias[kChannels];

  __device__ __forceinline__ Taps(const Filter& filter, int64_t channel) {
    filter.weight.element == Element::kFloat32 ? load<float>(filter, channel) : load<T>(filter, channel);
  }

 private:
  template <class Stored>
  __device__ __forceinline__ void load(const Filter& filter, int64_t channel) {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      const Stored* weights = filter.weight.at<Stored>(channel, max(filter.width - 1 - k, 0));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) back[c][k] = static_cast<float>(weights[c * filter.weight.stride[0]]);
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      bias[c] = static_cast<float>(filter.bias ? *filter.bias.at<Stored>(channel + c) : Stored{});
    }
  }
};

// Far out, SiLU's sigmoid and slope are exactly 1. That switches it off without a branch for every element.
__device__ __forceinline__ float silu_argument(const Filter& filter, float sum) { return filter.silu ? sum : 100.f; }

}  // namespace mamba3::conv
