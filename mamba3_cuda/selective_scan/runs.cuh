// How a block shares out a tile. A thread owns a run of 16 tokens in one channel and goes through the states one by
// one, so that sums over the state stay in its registers. A warp holds all four runs of eight channels.
#pragma once

#include "common/pack.cuh"
#include "common/ptx_sm80.cuh"
#include "selective_scan/arrange.h"

namespace mamba3::selective {

extern __shared__ __align__(16) char shared[];

constexpr int kWarpChannels = 32 / kRuns;
static_assert(kRuns == 4, "deal_sums and collect_runs add up four runs");

__device__ __forceinline__ int own_channel() { return threadIdx.x / 32 * kWarpChannels + threadIdx.x % kWarpChannels; }
__device__ __forceinline__ int own_run() { return threadIdx.x % 32 / kWarpChannels; }

// What the thread of another run in the same channel has.
__device__ __forceinline__ float of_run(float x, int run) {
  return __shfl_sync(kAllLanes, x, run * kWarpChannels + threadIdx.x % kWarpChannels);
}

// Keeps the compiler from working a value out again inside a loop.
__device__ __forceinline__ float pinned(float x) { return __uint_as_float(ptx::opaque(__float_as_uint(x))); }

using Run = float[kRun];

template <class Visit>
__device__ __forceinline__ void for_tokens(Visit visit) {
#pragma unroll
  for (int t = 0; t < kRun; ++t) visit(t);
}

template <class Visit>
__device__ __forceinline__ void for_tokens_reversed(Visit visit) {
  for_tokens([&](int t) { visit(kRun - 1 - t); });
}

// A shape as the kernels count it.
struct Counts {
  int length, group_channels, groups, group_strips, tiles, states, d_state;
  int pieces, piece_tiles;

  // Cuts each sequence into at most `pieces` that run side by side.
  static Counts of(const Shape& s, int64_t pieces) {
    const int64_t piece_tiles = ceil_div(s.tiles(), pieces);
    return {.length = static_cast<int>(s.length),
            .group_channels = static_cast<int>(s.group_channels()),
            .groups = static_cast<int>(s.groups),
            .group_strips = static_cast<int>(s.group_strips()),
            .tiles = static_cast<int>(s.tiles()),
            .states = s.padded_states(),
            .d_state = s.d_state,
            .pieces = static_cast<int>(ceil_div(s.tiles(), piece_tiles)),
            .piece_tiles = static_cast<int>(piece_tiles)};
  }

  __device__ __forceinline__ int tokens(int tile) const { return min(length - tile * kTile, kTile); }
  __device__ __forceinline__ int first_tile(int piece) const { return piece * piece_tiles; }
  __device__ __forceinline__ int last_tile(int piece) const { return min((piece + 1) * piece_tiles, tiles) - 1; }
};

// The channels that a block is working on.
struct Strip {
  int row, index;  // among the groups of all sequences, and within its group
  int batch, first_channel, channels;

  __device__ __forceinline__ Strip(const Counts& c, int row, int index)
      : row(row),
        index(index),
        batch(row / c.groups),
        first_channel(row % c.groups * c.group_channels + index * kStrip),
        channels(min(c.group_channels - index * kStrip, kStrip)) {}

  // Among those of all sequences.
  __device__ __forceinline__ int ordinal(const Counts& c) const { return row * c.group_strips + index; }

  // Where its share of each array starts.
  __device__ __forceinline__ int64_t sides(const Counts& c, int tile) const {
    return (int64_t{row} * c.tiles + tile) * (c.states * 2 * kTile);
  }
  __device__ __forceinline__ int64_t rates(const Counts& c) const {
    return int64_t{ordinal(c) - batch * c.groups * c.group_strips} * (c.states * kStrip);
  }
  __device__ __forceinline__ int64_t checkpoints(const Counts& c, int tile) const {
    return (int64_t{ordinal(c)} * c.tiles + tile) * (c.states * kStrip);
  }
  __device__ __forceinline__ int64_t marks(const Counts& c, int tile) const { return int64_t{batch} * c.tiles + tile; }

  // Of a parameter, for this thread's channel.
  template <int kDims, class... Index>
  __device__ __forceinline__ float own(float absent, const View<kDims>& view, Index... index) const {
    return own_channel() < channels ? read_or(absent, view, first_channel + own_channel(), index...) : absent;
  }

  // Between a state (batch, dim, N) and the (padded states, kStrip) that a block carries from tile to tile.
  __device__ __forceinline__ void load_state(float* carried, const View<3>& state, const Counts& c) const {
#pragma unroll 1
    for (int n = own_run(); n < c.states; n += kRuns) {
      const bool live = own_channel() < channels && n < c.d_state;
      carried[n * kStrip + own_channel()] = live ? read_or(0.f, state, batch, first_channel + own_channel(), n) : 0.f;
    }
  }
  __device__ __forceinline__ void store_state(const View<3>& state, const float* carried, const Counts& c) const {
    if (own_channel() >= channels) return;
#pragma unroll 1
    for (int n = own_run(); n < c.d_state; n += kRuns) {
      write(carried[n * kStrip + own_channel()], state, batch, first_channel + own_channel(), n);
    }
  }
};

// This thread's run of one state's B or C. The channels of a warp read the same 64 bytes at a time.
__device__ __forceinline__ void read_side(Run& run, const float* side) {
#pragma unroll
  for (int t = 0; t < kRun; t += 4) {
    const float4 four = *reinterpret_cast<const float4*>(side + t * kRuns + 4 * own_run());
    run[t] = four.x, run[t + 1] = four.y, run[t + 2] = four.z, run[t + 3] = four.w;
  }
}

// A run maps x to decay x + value. A chain of the four hands on what enters the tile, forwards or backwards in time.
class Chain {
 public:
  __device__ __forceinline__ explicit Chain(float decay) : own_(decay), inner_{of_run(decay, 1), of_run(decay, 2)} {}

  // Returns what enters this thread's run. Only the first run's `carried` counts.
  template <bool kBackwards>
  __device__ __forceinline__ float link(float carried, float value) const {
    static_assert(kRuns == 4);
    const auto run = [](int place) { return kBackwards ? kRuns - 1 - place : place; };
    // One round of shuffles, since the threads have little else to do meanwhile.
    const float first = of_run(fmaf(own_, carried, value), run(0));
    const float second = fmaf(inner_[kBackwards], first, of_run(value, run(1)));
    const float third = fmaf(inner_[!kBackwards], second, of_run(value, run(2)));
    const int place = run(own_run());
    return place == 3 ? third : place == 2 ? second : place == 1 ? first : carried;
  }

  // What passes from tile to tile waits in `boundary`.
  template <bool kBackwards>
  static __device__ __forceinline__ float take(const float* boundary) {
    const float carried = own_run() == (kBackwards ? kRuns - 1 : 0) ? *boundary : 0.f;
#ifdef MAMBA3_EVERY_LANE_ARRIVES
    __syncwarp();  // another lane overwrites it with what a shuffle makes of it, an order that racecheck does not
                   // follow
#endif
    return carried;
  }
  template <bool kBackwards>
  __device__ __forceinline__ void leave(float* boundary, float entering, float value) const {
    if (own_run() == (kBackwards ? 0 : kRuns - 1)) *boundary = fmaf(own_, entering, value);
  }

 private:
  float own_, inner_[2];
};

}  // namespace mamba3::selective
