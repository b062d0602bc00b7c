// The sizes and the shared memory of a sweep, which all its roles agree on.
#pragma once

#include "mamba3/hopper/clock.cuh"
#include "mamba3/hopper/work.cuh"

namespace mamba3::hopper {

template <DType kDType>
using TypeOf = std::conditional_t<kDType == DType::kBFloat16, bf16, f16>;

// Channels are rows in all three, as in the sweeps' accumulators.
template <int N>
struct TileRecord {
  BlockTile<N> state;    // S at the tile's start
  BlockTile<N> adjoint;  // dS at its end
  BlockTile<kRows> dy;   // the gradient of Y, before the norm and the gate
};

template <class Type, int kN, int kR, Pass kThePass>
struct Sweep {
  using T = Type;
  static constexpr int N = kN, R = kR;
  static constexpr Pass kPass = kThePass;
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;
  static constexpr int kTokens = kRows / R;
  static constexpr int kOctets = kTokens / 8;  // column groups of an accumulator per rank

  // A tile's keys pass through four hands: TMA, rotation, scores and state. The replay has no room for that many.
  static constexpr int kKeyStages = kPass == Pass::kReplay && R == 1 ? 3 : 4;
  static constexpr int kValueStages = 3;

  enum NamedBarrier { kClockBarrier = 1, kStateBarrier };

  // Going forward, queries read the state and keys write it. Going backward it is the other way round.
  struct Keys {
    Tile<kRows, N> readers, writers;
  };

  struct ForwardValues {
    Tile<kTokens> v, z;
  };
  struct ReplayValues {
    Tile<kTokens> v, z;
    Tile<kRows> dy;
  };
  struct AdjointValues {
    Tile<kTokens> v;
    BlockTile<kRows> dy;
  };
  using Values = std::conditional_t<kPass == Pass::kForward, ForwardValues,
                                    std::conditional_t<kPass == Pass::kReplay, ReplayValues, AdjointValues>>;

  // For the two channels of each row of lanes.
  struct ChannelWeights {
    float2 v[R][32], z[R][32], out[R][32];
  };

  struct Shared {
    Keys keys[kKeyStages];
    Values values[kValueStages];
    Tile<kRows> scores[2];
    Tile<kRows> out;
    Turns<kTokens> turns[2];
    TokenScalars<kTokens> scalars[kKeyStages];
    ClockTotals totals;
    ChannelWeights weights;
    float2 column_sums[2][8][32];  // one row from each warp of the cluster

    ptx::Barrier keys_loaded[kKeyStages], keys_ready[kKeyStages], keys_free[kKeyStages];
    ptx::Barrier turns_ready[2], turns_free[2];
    ptx::Barrier scores_ready[2], scores_free[2];
    ptx::Barrier values_loaded[kValueStages];
    ptx::Barrier column_sums_ready[2];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  static __device__ __forceinline__ int tile_of(const Work& work, int step) {
    return kBackwards ? work.tiles - 1 - (work.first_step + step) : work.first_step + step;
  }

  // Past the last step it is empty, so that fetching ahead needs no special case.
  static __device__ __forceinline__ Stretch stretch_of(const Work& work, int step) {
    const int token = work.sequence.begin + tile_of(work, step) * kTokens;
    return {work.sequence.row, work.head, token, step < work.steps ? work.sequence.end - token : 0};
  }

  static __device__ __forceinline__ int64_t record_number(const SweepParams& p, const Work& work, int step) {
    return (first_tile_number(p.shape, work.sequence, kTokens) + tile_of(work, step)) * work.strands + work.strand;
  }

  static __device__ __forceinline__ TileRecord<N>& record_of(const SweepParams& p, const Work& work, int step) {
    return reinterpret_cast<TileRecord<N>*>(p.records.tiles)[record_number(p, work, step)];
  }
};

// The two slices of a head read the same angle and key of a pool, and the first overwrites them at the end.
__device__ __forceinline__ void done_reading_state(const Shape& shape) {
  if (slices(shape) > 1) ptx::cluster_arrive();
}

__device__ __forceinline__ void wait_to_write_state(const Shape& shape) {
  if (slices(shape) > 1) ptx::cluster_wait();
}

}  // namespace mamba3::hopper
