// How the layer makes a decay rate out of its projection.
#pragma once

#include "common/activations.cuh"

namespace mamba3::layer {

__device__ __forceinline__ float heavy_tail(float x) { return x < 0.f ? 1.f / (1.f - x) : 1.f + x; }

// -A, which is at least `floor`. A NaN stays a NaN.
__device__ __forceinline__ float decay_rate(float x, bool is_softplus, float floor) {
  const float rate = is_softplus ? softplus(x) : heavy_tail(x);
  return rate < floor ? floor : rate;
}

}  // namespace mamba3::layer
