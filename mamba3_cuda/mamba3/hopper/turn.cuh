// How cos and sin pass through shared memory.
#pragma once

#include "common/numeric.cuh"

namespace mamba3::hopper {

// The low ranks have so many tokens to a tile that there is room only for float16. Its 11 bits are as many as any
// operand has, but each use takes an instruction to unpack it.
template <int R>
constexpr int kTurnWords = R < 4 ? 1 : 2;

template <int kWords>
struct Turn {
  uint32_t words[kWords];

  static __device__ __forceinline__ Turn of(float2 exact) {
    if constexpr (kWords == 1) {
      return {pack<f16>(exact.x, exact.y)};
    } else {
      return {__float_as_uint(exact.x), __float_as_uint(exact.y)};
    }
  }

  __device__ __forceinline__ float2 cos_and_sin() const {
    return kWords == 1 ? unpack<f16>(words[0]) : float2{__uint_as_float(words[0]), __uint_as_float(words[kWords - 1])};
  }
};

}  // namespace mamba3::hopper
