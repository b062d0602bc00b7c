// The scalars of a tile's tokens.
#pragma once

namespace mamba3::scan {

// Past the end of the sequence all inputs count as zero, so that those tokens neither decay, turn nor add.
template <int kTokens>
struct alignas(16) Scalars {
  float dt[kTokens];
  float cs[kTokens];          // the sum of the base-2 log decays so far in the tile
  float gamma[kTokens];       // sigmoid(trap_t) dt_t
  float w[kTokens];           // gamma_t + (1 - sigmoid(trap_t+1)) dt_t+1
  float from_start[kTokens];  // exp2(cs_t)
  float to_end[kTokens];      // exp2(cs_last - cs_t) w_t

  __device__ __forceinline__ float decay() const { return from_start[kTokens - 1]; }
};

}  // namespace mamba3::scan
