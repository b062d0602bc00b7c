// The sizes and the shared memory of a sweep, which all its roles agree on.
#pragma once

#include <algorithm>

#include "mamba3/hopper/clock.cuh"
#include "mamba3/hopper/kernels.h"
#include "mamba3/hopper/record.cuh"
#include "mamba3/scan/work.cuh"

namespace mamba3::hopper {

// Registers of a thread, by role. Other splits were not measured. More for a role can make it spill more, so read the
// builder's report after a change.
struct SweepRegisters {
  static constexpr int kLaunched = ptx::kRegistersPerSm / kSweepThreads;
  static constexpr int kClock = 88, kRotation = 104, kScores = 80, kState = 240;

  static_assert(kSweepThreads == 4 * kGroupThreads, "a warpgroup for each role");
  static_assert(kClock + kRotation + kScores + kState <= 4 * kLaunched,
                "a role would wait for ever for registers that no other gives up");
};

template <class Type, int kN, int kR, Pass kThePass>
struct Sweep {
  using T = Type;
  static constexpr int N = kN, R = kR;
  static constexpr Pass kPass = kThePass;
  static constexpr bool kBackwards = kPass == Pass::kAdjoint;
  static constexpr int kTokens = kRows / R;
  static constexpr int kOctets = kTokens / 8;  // column groups of an accumulator per rank
  static_assert(8 * kOctets * R == kRows, "ranks fill the tile, and share no column group");
  static_assert(sizeof(T) == 2 && (N == 64 || N == 128), "what wgmma::multiply takes");

  // A tile's keys pass through four hands: TMA, rotation, scores and state. The replay has no room for that many.
  // Values pass through three: TMA, state and the store. Other depths were not measured.
  static constexpr int kKeyStages = kPass == Pass::kReplay && R == 1 ? 3 : 4;
  static constexpr int kValueStages = 3;

  enum NamedBarrier { kClockBarrier = 1, kStateBarrier };

  // Going forward, queries read the state and keys write it. Going backward it is the other way round.
  struct Keys {
    Tile<kRows, N> writers, readers;
  };
  static_assert(sizeof(Keys) == 2 * kRows * N * sizeof(T), "the clock and the rotation reach readers from writers");

  // The pass's output takes the place of z, or of v. ldmatrix and stmatrix move no fewer than 16 rows.
  using TokenTile = Tile<std::max(kTokens, 16)>;
  struct ForwardValues {
    TokenTile v;
    Tile<kRows> z_then_out;
  };
  struct ReplayValues {
    TokenTile v, z_then_out;
    Tile<R == 8 ? kRows + 8 : kRows> dy;
  };
  struct AdjointValues {
    TokenTile v_then_out;
    BlockTile<kRows> dy;
  };
  using Values = std::conditional_t<kPass == Pass::kForward, ForwardValues,
                                    std::conditional_t<kPass == Pass::kReplay, ReplayValues, AdjointValues>>;

  static __device__ __forceinline__ const auto& out_of(const Values& values) {
    if constexpr (kBackwards) {
      return values.v_then_out;
    } else {
      return values.z_then_out;
    }
  }

  // For the two channels of each row of lanes.
  struct ChannelWeights {
    float2 v[R][32], z[R][32], out[R][32];
  };

  struct Shared {
    Keys keys[kKeyStages];
    Values values[kValueStages];
    Tile<kRows> scores[2];
    Turns<kTokens> turns[2];
    TokenScalars<kTokens> scalars[kKeyStages];
    Work work;
    ClockTotals totals;
    ChannelWeights weights;
    float2 column_sums[2][8][32];  // one row from each warp of the cluster
    float previous_key[R * N];

    // sweep.cuh has their table.
    Ring<kKeyStages> keys_loaded, keys_ready;
    Ring<2> turns_ready, turns_free, scores_ready, column_sums_ready;
    Ring<kValueStages> values_loaded;
    Ring<4> tile_done;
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

  static __device__ __forceinline__ int record_step(const Work& work) {
    return kBackwards ? -work.strands : work.strands;
  }

  static __device__ __forceinline__ TileRecord<N, R>& record_of(const SweepParams& p, const Work& work, int step) {
    const int64_t number = work.first_record + int64_t{step} * record_step(work);
    return *reinterpret_cast<TileRecord<N, R>*>(p.records.tiles + number * record_bytes(N, R, p.records.with_states));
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
