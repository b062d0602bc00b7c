// A bias that no rotation follows, as a product of two 16-bit numbers. One packed FMA then adds it to two elements and
// rounds once, where unpacking, adding and packing take five instructions. Every kernel must factor it alike.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3::scan {

// Replaces each pair with the bits of its two left factors and those of its two right ones. The best of sixteen
// products has three more bits than T.
template <class T, int kCount>
__device__ __forceinline__ void factor_pairs(float (&x)[kCount]) {
  float best[kCount], least[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) best[i] = 1, least[i] = INFINITY;
  const auto right_of = [&](int i, float low, float high) {
    return pack<T>(x[i] * ptx::reciprocal(low), x[i + 1] * ptx::reciprocal(high));
  };
#pragma unroll 4
  for (int candidate = 0; candidate < 16; ++candidate) {
    const float left = 1 + candidate * (7 / 128.f);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 right = unpack<T>(right_of(i / 2 * 2, left, left));
      const float error = fabsf(fmaf(left, i % 2 ? right.y : right.x, -x[i]));
      if (error < least[i]) least[i] = error, best[i] = left;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    x[i + 1] = __uint_as_float(right_of(i, best[i], best[i + 1]));
    x[i] = __uint_as_float(pack<T>(best[i], best[i + 1]));
  }
}

template <class T>
__device__ __forceinline__ uint32_t add_factored(uint32_t pair, float left, float right) {
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
  const auto as_pair = [](const auto& bits) { return reinterpret_cast<const Pair&>(bits); };
  const Pair sum = __hfma2(as_pair(left), as_pair(right), as_pair(pair));
  return reinterpret_cast<const uint32_t&>(sum);
}

// For the kernels that lay out a table, which are not compiled for each dtype.
__device__ __forceinline__ void factor_pair(float (&x)[2], bool is_bfloat16) {
  is_bfloat16 ? factor_pairs<bf16>(x) : factor_pairs<f16>(x);
}

}  // namespace mamba3::scan
