// The causal mask of a tile, for query token t and key token s:
//
//   M[t, s] = exp2(cs_t - cs_s) w_s  if s < t,        gamma_t  if s = t,        0  if s > t
//
// It applies to accumulators whose rows are queries, in blocks of 16 columns: eight elements to a thread.
#pragma once

#include "mamba3/hopper/tile.cuh"
#include "mamba3/scan/scalars.cuh"

namespace mamba3::hopper {

struct MaskBlock {
  bool is_diagonal;
  float factors[8];
};

template <int kTokens>
class Mask {
 public:
  // Blocks of distinct tokens. With more than one rank, the columns go through them again and again.
  static constexpr int kBlocks = kTokens < 16 ? 1 : kTokens / 16;

  __device__ __forceinline__ Mask(const Scalars<kTokens>& scalars, const Place& at) : scalars_(scalars), at_(at) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t token = 16 * diagonal() + (8 * h) % kTokens + at.g;
      cs_[h] = scalars.cs[token], gamma_[h] = scalars.gamma[token];
    }
  }

  // The block that has the same tokens as this warp's rows. Those before it have earlier ones; M is 0 after it.
  __device__ __forceinline__ uint32_t diagonal() const { return at_.warp % kBlocks; }

  template <bool kOnDiagonal>
  __device__ __forceinline__ MaskBlock block(uint32_t index) const {
    MaskBlock mask{kOnDiagonal};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t column = 16 * index + (8 * j) % kTokens + 2 * at_.c;
      const float2 cs = load_pair(scalars_.cs + column), w = load_pair(scalars_.w + column);
#pragma unroll
      for (int i = 4 * j; i < 4 * j + 4; ++i) {
        const int h = i / 2 % 2, e = i % 2, octets_apart = !kOnDiagonal ? 1 : kTokens == 8 ? 0 : h - j;
        const bool earlier = octets_apart == 0 ? 2 * at_.c + e < at_.g : octets_apart > 0;
        const bool same = octets_apart == 0 && 2 * at_.c + e == at_.g;
        // A choice between the results would be compiled into divergent branches.
        const float decay = ptx::exp2(earlier ? cs_[h] - (e ? cs.y : cs.x) : -INFINITY), w_s = e ? w.y : w.x;
        mask.factors[i] = octets_apart < 0   ? 0.f
                          : octets_apart > 0 ? decay * w_s
                                             : fmaf(decay, w_s, same ? gamma_[h] : 0.f);
      }
    }
    return mask;
  }

  // Calls visit(first, index, mask, eight elements of each accumulator) for each block first + index in which M is
  // not all zero. The diagonal is a different block for each warp, and is picked out so that its code is there once.
  template <class Visit, class... Accumulator>
  __device__ __forceinline__ void for_each_block(Visit visit, const Accumulator&... accumulators) const {
#pragma unroll
    for (int index = 0; index < kBlocks - 1; ++index) {
      if (index >= diagonal()) break;
      const MaskBlock mask = block<false>(index);
#pragma unroll
      for (int first = 0; first < 4; first += kBlocks)
        visit(first, index, mask, pick_block<1>(accumulators, first + index)...);
    }
    const MaskBlock mask = block<true>(diagonal());
#pragma unroll
    for (int first = 0; first < 4; first += kBlocks)
      visit(first, diagonal(), mask, pick_block<kBlocks>(accumulators, first)...);
  }

  // Calls visit(key's rank, half, element) for the elements of a block on the diagonal whose key may be of the same
  // token as their query, which is row(half). It is, where has_own().
  template <class Values, class Visit>
  __device__ __forceinline__ void for_each_own(int first, const Values& values, Visit visit) const {
    constexpr int kRanks = kTokens == 8 ? 2 : 1;  // of the block's columns
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const int half = i % 2, octet = kRanks == 2 ? i / 2 : half, even = 4 * octet + 2 * half;
      visit(16 * first / kTokens + i / 2, half, at_.g % 2 ? values[even + 1] : values[even]);
    }
  }

  __device__ __forceinline__ bool has_own() const { return at_.c == at_.g / 2; }
  __device__ __forceinline__ uint32_t row(int half) const { return 16 * at_.warp + 8 * half + at_.g; }
  __device__ __forceinline__ float gamma(int half) const { return gamma_[half]; }

 private:
  struct Eight {
    float values[8];
    __device__ __forceinline__ float operator[](int i) const { return values[i]; }
  };

  // Of kChoices blocks from `first` on, the diagonal one.
  template <int kChoices>
  __device__ __forceinline__ Eight pick_block(const float (&accumulator)[32], int first) const {
    Eight picked;
#pragma unroll
    for (int i = 0; i < 8 * kChoices; ++i) {
      picked.values[i % 8] =
          i < 8 || i / 8 == at_.thread / 32 % kBlocks ? accumulator[8 * first + i] : picked.values[i % 8];
    }
    return picked;
  }

  const Scalars<kTokens>& scalars_;
  const Place& at_;
  float cs_[2], gamma_[2];
};

// Writes block `index` of a masked accumulator.
template <class T, class Eight>
__device__ __forceinline__ void store_masked(Tile<kRows>& tile, uint32_t fragment, uint32_t index,
                                             const MaskBlock& mask, const Eight& values) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    words[i / 2] = pack<T>(values[i] * mask.factors[i], values[i + 1] * mask.factors[i + 1]);
  ptx::store_matrices<false>(tile.at_block(fragment, index), words);
}

// For the blocks in which M is zero, which for_each_block leaves out.
__device__ __forceinline__ void clear(Tile<kRows>& tile, uint32_t fragment) {
  const uint32_t zeros[4] = {};
#pragma unroll
  for (int index = 0; index < 4; ++index) ptx::store_matrices<false>(tile.at_block(fragment, index), zeros);
}

}  // namespace mamba3::hopper
