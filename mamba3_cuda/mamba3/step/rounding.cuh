// Stochastic rounding to 16 bits. Rounded to nearest, a slowly decaying state would never decay at all.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3::step {

// Random words that depend on the seed and on a position in the state, and not on the order of the batch. `stream`
// tells apart the states that share a seed: by their slots under the call's seed, and by their tokens under a
// sequence's.
class Noise {
 public:
  __device__ __forceinline__ Noise(uint64_t seed, uint32_t stream, unsigned head, unsigned row, unsigned column) {
    key_ = scramble(seed >> 32);
    for (const uint32_t part : {uint32_t(seed), stream, head << 16 | row << 8 | column}) {
      key_ = scramble(key_ + part);
    }
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t counter) const { return mix(key_ + counter * kGolden); }

 private:
  static constexpr uint32_t kGolden = 0x9e3779b9u, kMultiplier = 0x45d9f3bu;

  // The halves of a wide product, folded together.
  static __device__ __forceinline__ uint32_t mix(uint32_t x) {
    const uint64_t product = static_cast<uint64_t>(x) * (x ^ kGolden);
    return static_cast<uint32_t>(product) ^ static_cast<uint32_t>(product >> 32);
  }

  static __device__ __forceinline__ uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * kMultiplier;
    x = (x ^ x >> 16) * kMultiplier;
    return x ^ x >> 16;
  }

  uint32_t key_;
};

// Moves each value away from zero by a uniform share of the spacing of `Stored` there, then rounds towards zero.
// Adding the noise to the bits instead would turn some NaNs into zeros.
template <class Stored>
__device__ __forceinline__ uint32_t pack_stochastically(float low, float high, uint32_t noise) {
  constexpr bool kBFloat16 = std::is_same_v<Stored, bf16>;
  constexpr float kSpacing = kBFloat16 ? 0x1p-7f : 0x1p-10f;
  const auto dither = [noise](float x, uint32_t selector) {
    // 128 plus 16 bits of noise as a fraction, and from that the middle of one of 65,536 equal parts of the spacing.
    const float biased = __uint_as_float(__byte_perm(noise, __float_as_uint(128.f), selector));
    const float share = fmaf(biased, kSpacing, (0x1p-17f - 128.f) * kSpacing);
    const float normal = kBFloat16 ? x : copysignf(fmaxf(fabsf(x), 0x1p-14f), x);
    return __fmaf_rz(__uint_as_float(__float_as_uint(normal) & 0xff800000u), share, x);
  };
  return ptx::pack_towards_zero<kBFloat16>(dither(low, 0x7610), dither(high, 0x7632));
}

}  // namespace mamba3::step
