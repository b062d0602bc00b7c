// The activations that the families share, to float32 accuracy unless they are called coarse.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3 {

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1.f + ptx::exp2(-kLog2E * x)); }

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

__device__ __forceinline__ float silu_slope(float x) {
  const float open = sigmoid(x);
  return fmaf(x * open, 1.f - open, open);
}

// One special-function instruction in place of two. Good to 11 bits, which is enough beside 16-bit operands.
__device__ __forceinline__ float coarse_sigmoid(float x) { return fmaf(ptx::coarse_tanh(0.5f * x), 0.5f, 0.5f); }

__device__ __forceinline__ float coarse_silu(float x) { return fmaf(ptx::coarse_tanh(0.5f * x), 0.5f * x, 0.5f * x); }

// Beyond this, softplus is the identity in float32.
constexpr float kSoftplusLimit = 20.f;

// For x up to that limit. Steps are small, and a phase sums them over the whole sequence, so the logarithm must be the
// exact one.
struct Softplus {
  float value, slope;

  __device__ __forceinline__ explicit Softplus(float x) {
    const float grown = expf(x);
    value = log1pf(grown);
    slope = __fdividef(grown, 1.f + grown);
  }
};

__device__ __forceinline__ float softplus(float x) { return x > kSoftplusLimit ? x : Softplus(x).value; }

}  // namespace mamba3
