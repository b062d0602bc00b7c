// The shared memory of a sweep, and its course through the tiles.
#pragma once

#include "mamba3/fragments/channels.cuh"
#include "mamba3/fragments/kernels.h"
#include "mamba3/fragments/keys.cuh"
#include "mamba3/scan/work.cuh"

namespace mamba3::fragments {

template <int R>
struct SweepMemory {
  KeyTile keys[kMostPanels][2];  // by Side: q and k as they are copied, and then Q' and K'
  union {
    Tile scores;
    float previous_key[R][kMostPanels * kColumns];  // before the first tile
  };
  TokenBand<R> v[kWarps];
  TokenBand<R> out[kWarps];  // first holds what the ending reads: z, or in the adjoint pass v
  Weights<R> weights;
  Scalars<Columns<R>::kTokens> scalars[2 * clock_teams(Columns<R>::kTokens)];  // a ring, by step
  float phases[kMostPanels * kBlockAngles];                                    // in turns, at the tile's start
  union {                                                                      // each warp's part of the norm
    float2 squares[kWarps][32];
    float4 norm_sums[kWarps][32];  // in the replay
  };
  // These are here because registers are too few.
  Fragment sorting[32];  // by lane
  struct alignas(16) {
    const char *q, *k;
  } first_keys[kThreads];  // as KeyCopier has them
  Timelines timelines;
  struct {
    char *v, *z, *dy, *out;
  } starts;  // of the strand
  union {
    Work work;
    char room_for_work[160];  // so that sweep_shared_bytes need not know its size
  };
  float decay_sum;           // of a summary
  uint32_t waiting_members;  // of the bundle, a bit for each
  int width;                 // as in ChannelCursor

  __device__ __forceinline__ ChannelCursor cursor(const Rows& rows, char* start, const Place& at) const {
    return {rows, start, at, width};
  }
};

// The backward's passes have dy, with up to R rows to a token, or dY.
template <int R>
struct BackwardSweepMemory : SweepMemory<R> {
  union {
    TokenBand<R> dy[R][kWarps];
    Tile recorded_dy;
  };
};

template <int R, Pass kPass>
using MemoryOf = std::conditional_t<kPass == Pass::kForward, SweepMemory<R>, BackwardSweepMemory<R>>;

// Inputs are called into L2 this many tiles ahead. At three, the replay's records push them out again, and it reads 1.7
// times their bytes from DRAM.
constexpr int kLookahead = 2;

// Where a sweep is. The functions take the tile that is `ahead` steps on.
template <int R, bool kBackwards>
class Course {
 public:
  __device__ __forceinline__ Course(const SweepParams& p, const Work& work)
      : is_summary(uniform(work.summary)),
        steps(uniform(work.steps)),
        row(uniform(work.sequence.row)),
        head(uniform(work.head)),
        group(uniform(work.head / (p.shape.heads / p.shape.groups))),
        p_(p),
        end_(uniform(work.sequence.end)),
        strand_(uniform(work.strand)) {
    const int first = kBackwards ? work.tiles - 1 - work.first_step : work.first_step;
    token_ = uniform(work.sequence.begin + first * kTokens);
    tile_number_ = uniform(first_tile_number(p.shape, work.sequence, kTokens) + first);
  }

  __device__ __forceinline__ bool has(int ahead) const { return step + ahead < steps; }
  __device__ __forceinline__ Stretch tile(int ahead) const {
    const int token = token_ + ahead * kSense * kTokens;
    return {row, head, token, has(ahead) ? end_ - token : 0};
  }
  __device__ __forceinline__ uint32_t tile_number(int ahead) const { return tile_number_ + ahead * kSense; }
  __device__ __forceinline__ uint32_t record_number(int ahead) const {
    return tile_number(ahead) * p_.strands + strand_;
  }

  __device__ __forceinline__ void advance() { ++step, token_ += kSense * kTokens, tile_number_ = tile_number(1); }

  const bool is_summary;
  const uint32_t steps;
  const int row, head, group;
  uint32_t step = 0;

 private:
  static constexpr int kTokens = Columns<R>::kTokens, kSense = kBackwards ? -1 : 1;

  const SweepParams& p_;
  const int end_, strand_;
  int token_;
  uint32_t tile_number_;
};

// The same place, which ptxas takes for a new one. It would otherwise work out all that follows from it ahead of the
// loop, and spill that.
__device__ __forceinline__ Place renewed(Place at) {
  at.thread = kept(at.thread), at.lane = at.thread % 32, at.g = at.lane / 4, at.c = at.lane % 4;
  return at;
}

// The thread's first channel in the head. Its other one is eight further.
__device__ __forceinline__ int first_channel(const Work& work, const Place& at) {
  return kChannels * work.slice + 16 * at.warp + at.g;
}

}  // namespace mamba3::fragments
