// Arithmetic that the scan and the step share. The special-function unit bounds the scan, so it is used sparingly.
#pragma once

#include "common/activations.cuh"
#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3::selective {

// max(x, 0) + log(1 + e) with e = exp(-|x|). A minimax polynomial for log(1 + e) / e keeps the relative error at 2e-7
// for float and 6e-5 for 16-bit types however small the result is, which the hardware's logarithm would not.
template <class T>
__device__ __forceinline__ float polynomial_softplus(float x) {
  const float e = ptx::exp2(-kLog2E * fabsf(x));
  const auto horner = [e](float sum, auto... coefficients) {
    ((sum = fmaf(sum, e, coefficients)), ...);
    return sum;
  };
  if constexpr (sizeof(T) == 4) {
    return horner(-0.0085391988f, 0.0440896037f, -0.107681684f, 0.177452403f, -0.244954629f, 0.332754799f,
                  -0.499974054f, 0.999999806f, fmaxf(x, 0.f));
  } else {
    return horner(0.0413472586f, -0.157427147f, 0.306300917f, -0.496977812f, 0.999943279f, fmaxf(x, 0.f));
  }
}

// A in base 2, and finite, since a step of 0 must leave the state alone.
__device__ __forceinline__ float rate_of(float A) { return ptx::max_nan(A * kLog2E, -3e38f); }

// Sums four values over four lanes that lie `step` apart, of which the i-th gets the i-th sum.
__device__ __forceinline__ float deal_sums(const float (&values)[4], int step) {
  const auto exchange = [](float even, float odd, int mask) {
    const bool is_odd = threadIdx.x & mask;
    return (is_odd ? odd : even) + __shfl_xor_sync(kAllLanes, is_odd ? even : odd, mask);
  };
  return exchange(exchange(values[0], values[1], step), exchange(values[2], values[3], step), 2 * step);
}

}  // namespace mamba3::selective
