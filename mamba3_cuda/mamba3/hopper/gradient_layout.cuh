// The sizes, the work and the shared memory of the gradient kernel, which its roles agree on.
#pragma once

#include <algorithm>

#include "mamba3/hopper/clock.cuh"
#include "mamba3/hopper/kernels.h"
#include "mamba3/hopper/record.cuh"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::hopper {

enum Side { kQuerySide, kKeySide };

// On this path a layer is a slice.
__device__ __forceinline__ int64_t strand_of(const GradientParams& p, const TileWork& work, int step) {
  return int64_t{work.first_head + step} * slices(p.shape) + work.layer;
}

// `count` floats to a strand.
__device__ __forceinline__ float* bias_sums_of(const GradientParams& p, const TileWork& work, int step, int count) {
  return p.buffers.bias_sums + (work.tile * p.shape.heads * slices(p.shape) + strand_of(p, work, step)) * count;
}

// Tables over a block of angles hold them in the order that gives a lane of an accumulator its four pairs together.
// Odd rows swap their halves, which keeps two rows out of each other's banks.
__device__ __forceinline__ uint32_t angle_position(uint32_t angle, bool interleaved) {
  return angle / 16 * 16 +
         (interleaved ? angle % 4 * 4 + angle / 4 % 4 : angle / 2 % 4 * 4 + angle / 8 % 2 * 2 + angle % 2);
}

template <class Type, int kN, int kR>
struct Gradient {
  using T = Type;
  static constexpr int N = kN, R = kR;
  static constexpr int kTokens = kRows / R;
  static constexpr int kOwn = kTokens / 4;
  static constexpr int kMaxBlocks = N / 2 / kBlockAngles;

  enum NamedBarrier { kTokenBarrier = 1, kSidesBarrier };

  struct Weights {
    float bias[2][R][N];  // in the order of bias_position; factored in a second block that has no angles
    float mimo_v[R][kChannels];
  };
  static_assert(sizeof(Weights) == strand_weight_count(R, N) * sizeof(float));

  // cross(X, dX) of each row and angle. Each side's takes the place of the state that it multiplies by.
  using Crosses = float[kMaxBlocks][kRows][kBlockAngles];
  static_assert(sizeof(Crosses) == sizeof(BlockTile<N>));

  // Everything about one head.
  struct Stage {
    Tile<kRows> values;  // V, and later the scores. At rank 1, v arrives here.
    TileRecord<N> record;
    Weights weights;
    Turns<kTokens> turns[kMaxBlocks];
    TokenScalars<kTokens> scalars;
    float state_dots[2][kRows];   // Q . (dY S) and K . (V dS)
    float query_cross[4][N / 2];  // each warp's sum of cross(Q, from_start dY S)
    float state_cross[N / 2];     // cross(S, dS), by angle and not by position
    float4 state_dot[N / 64];     // each warp's part of S . dS

    __device__ __forceinline__ BlockTile<N>& state_of(int side) { return record.states[side]; }
    __device__ __forceinline__ Crosses& crosses(int side) { return reinterpret_cast<Crosses&>(state_of(side)); }
  };

  struct NoTile {};

  struct Shared {
    Tile<kRows, N> raw[2], rotated[2];  // by side
    Stage stages[2];
    [[no_unique_address]] std::conditional_t<R == 1, NoTile, Tile<kTokens>[2]> raw_values;
    float rates[kMaxBlocks][kOwn / 2][kGroupThreads][2];  // a thread's own
    TileWork work;
    ClockTotals totals;

    // Of the pairs (Q K') * (dY V')...
    float row_flow[kRows];                        // times M, over earlier tokens
    float row_same[kRows];                        // over the same token
    float column_flow[4][std::max(kTokens, 16)];  // times M / w, over each warp's later tokens
    float cross_totals[2][4][kBlockAngles];
    float2 flow_totals[4];

    Ring<1> keys_loaded;
    Ring<2> loaded, prepared;
    Ring<1> rotated_ready, scores_ready, crosses_ready;

    __device__ __forceinline__ uint32_t v_address(uint32_t step) const {
      if constexpr (R == 1) {
        return stages[step % 2].values.address();
      } else {
        return raw_values[step % 2].address();
      }
    }
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace mamba3::hopper
