// The work and the shared memory of the gradient kernel, which its roles agree on.
#pragma once

#include "mamba3/fragments/gradient_panel.cuh"
#include "mamba3/hopper/kernels.h"
#include "mamba3/hopper/record.cuh"

namespace mamba3::hopper::gradient {

// Threads hold their matrices as in the fragment kernels.
using fragments::Accumulator, fragments::Fragment, fragments::Fragments, fragments::kBlocks, fragments::Place;
using fragments::Head, fragments::HeadCursor, fragments::HeadScalars, fragments::kKeySide, fragments::kQuerySide;

constexpr int kMostPanels = fragments::kMostPanels;

// Registers of a thread, by role.
struct Registers {
  static constexpr int kLaunched = 168, kPanel = 216, kTokens = 72;

  static_assert(kLaunched * kGradientThreads <= ptx::kRegistersPerSm);
  static_assert(2 * kPanel + kTokens <= 3 * kLaunched,
                "a role would wait for ever for registers that no other gives up");
};

enum NamedBarrier { kTokenBarrier = 1, kFirstPanelBarrier };

// As the backward's opening kernel lays them out.
template <int R>
struct StrandWeights {
  fragments::RowTable<R> biases[kMostPanels][2];  // by Side
  float mimo_v[R][kChannels];
};

// What is copied for each head, besides v.
enum Part { kDy, kWeights, kOwnProducts, kScalars, kState, kAdjointState, kPhases, kParts };

// What a turn is about.
struct Task {
  int tile, step;

  __device__ __forceinline__ Task next(int heads) const {
    return step + 1 < heads ? Task{tile, step + 1} : Task{tile + 1, 0};
  }
};

// A layer is the panels of one slice that a block takes.
struct Work : fragments::GradientWork {
  HeadCursor<const void> parts[kParts];

  template <int R>
  __device__ __forceinline__ void find(const GradientParams& p, const TileWork& own, uint32_t run) {
    static_assert(sizeof(StrandWeights<R>) == strand_weight_count(R) * sizeof(float));
    locate(p, own, gradient_panels(p.shape), run);
    const uint64_t strands = slices(p.shape), bytes = record_bytes(R, true);
    const Records& records = p.buffers.records;
    const int64_t number = own.record(p, 0, slice);
    const auto of_record = [&](size_t offset) {
      return HeadCursor<const void>{records.tiles + number * bytes + offset, strands * bytes};
    };
    parts[kDy] = of_record(offsetof(TileRecord<R>, dy)), parts[kScalars] = of_record(offsetof(TileRecord<R>, scalars));
    parts[kOwnProducts] = of_record(offsetof(TileRecord<R>, own_products));
    parts[kPhases] = {phases.first, phases.step_bytes};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RecordedStates& from = records.apart[i];
      const int64_t kept_number = number - from.left_out(own.sequence, i) * int64_t(p.heads * strands);
      parts[kState + i] = {from.states + kept_number * p.state_bytes, strands * p.state_bytes};
      if (!from.has_ends && (i == 0 ? own.starts_sequence : own.remaining <= kRows / R)) {
        parts[kState + i] = {p.buffers.zero_states + blockIdx.x % kZeroStates * p.state_bytes, 0};
      }
    }
    parts[kWeights] = {p.buffers.weights + (first_head * strands + slice) * strand_weight_count(R),
                       strands * sizeof(StrandWeights<R>)};
  }
};

// (cos, sin) at a thread's tokens, in float16 as the sweeps have them. Indexed like an accumulator.
template <int R>
struct Turns {
  alignas(16) float pairs[fragments::Columns<R>::kOwn];

  __device__ __forceinline__ float2 operator[](int i) const {
    return unpack<f16>(__float_as_uint(pairs[fragments::Columns<R>::own(i)]));
  }
};

// V, and where v arrives. With an empty [[no_unique_address]] member for rank 1, nvcc 13.0 steps through an array of
// these by the wrong size.
template <int R>
struct Values {
  Tile<kRows> tile;
  Tile<kRows / R> raw;

  __device__ __forceinline__ uint32_t raw_address() const { return raw.address(); }
};

template <>
struct Values<1> {
  Tile<kRows> tile;

  __device__ __forceinline__ uint32_t raw_address() const { return tile.address(); }
};

// A turn is one head of one tile. Turn t has entry t % n of each array of n.
template <int R>
struct Memory {
  static constexpr int kTokens = kRows / R, kStages = 3;

  // Between a thread of the first panel and the one in its place in the token role.
  struct Angles {
    fragments::OwnRows<R> turns_then_crosses;
    float turning[kGroupThreads];
  };

  // Where a Part goes, whichever the turn.
  struct alignas(16) Destination {
    uint32_t first, entries, entry_bytes, bytes;
  };

  Values<R> values[kStages];
  Tile<kRows> scores[2];  // queries are its rows
  BlockTile<kRows> dy[kStages];
  BlockTile<kMostPanels * kColumns> states[2][2];  // S and dS. With one panel, the rows are half as long.
  StrandWeights<R> weights[kStages];
  alignas(16) OwnProducts<R> own_products[2][kRows / 2];
  alignas(16) float phases[2][kBlockAngles];
  HeadScalars<R> heads[4];
  fragments::PanelSums<R> sums[2][kMostPanels];
  Angles angles[2];
  fragments::PhaseSums<R> dsteps;

  // Of the tile.
  fragments::KeyTile raw_keys[kMostPanels][2];
  fragments::OwnRows<R> rates[2];  // this one's, and the next one's
  fragments::OwnRows<R> drates;

  // Of the block.
  Fragment sorting[32];  // by lane
  Destination destinations[kParts];
  Work works[most_gradient_tiles(R)];
  int tiles;

  // gradient.cuh has their table.
  Ring<2> loaded, states_loaded, scores_ready, states_read, panels_done;
};

}  // namespace mamba3::hopper::gradient
