// The causal mask of a tile, for query token t and key token s:
//
//   M[t, s] = exp2(cs_t - cs_s) w_s  if s < t,        gamma_t  if s = t,        0  if s > t
#pragma once

#include "mamba3/hopper/clock.cuh"

namespace mamba3::hopper {

// A thread's part of M, in the layout of an accumulator whose rows are queries. It repeats for every rank, so the entry
// for accumulator element i is mask[i % (kTokens / 2)].
template <int kTokens>
__device__ __forceinline__ void causal_mask(float (&mask)[kTokens / 2], const TokenScalars<kTokens>& scalars,
                                            const Place& at) {
  const int rows[2] = {(16 * at.warp + at.g) % kTokens, (16 * at.warp + at.g + 8) % kTokens};
  const float row_cs[2] = {scalars.cs[rows[0]], scalars.cs[rows[1]]};
  const float gamma[2] = {scalars.gamma[rows[0]], scalars.gamma[rows[1]]};
  const auto fill_octet = [&](int j, bool near_diagonal) {
    const int column = 8 * j + 2 * at.c;
    const float2 cs = load_pair(scalars.cs + column), w = load_pair(scalars.w + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int h = i / 2, e = i % 2;
      const int distance = kTokens < kRows ? rows[h] - column - e : at.g - 2 * at.c + 8 * (h - j % 2) - e;
      const float earlier = ptx::exp2(row_cs[h] - (e ? cs.y : cs.x)) * (e ? w.y : w.x);
      mask[4 * j + i] = !near_diagonal || distance > 0 ? earlier : distance == 0 ? gamma[h] : 0.f;
    }
  };
  if constexpr (kTokens < kRows) {
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) fill_octet(j, true);
  } else {
    // At rank 1, only one block of 16 columns meets a warp's part of the diagonal.
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block < at.warp) {
        fill_octet(2 * block, false), fill_octet(2 * block + 1, false);
      } else if (block == at.warp) {
        fill_octet(2 * block, true), fill_octet(2 * block + 1, true);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) mask[8 * block + i] = 0;
      }
    }
  }
}

}  // namespace mamba3::hopper
