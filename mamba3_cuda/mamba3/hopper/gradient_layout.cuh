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
template <int R>
struct Registers {
#ifndef GR_TURNED
#define GR_TURNED (R == 1 ? 240 : 216)
#define GR_TOKENS 72
#endif
  static constexpr int kLaunched = 168, kTurned = GR_TURNED, kTokens = GR_TOKENS,
                       kPlain = 3 * kLaunched - kTurned - kTokens;

  static_assert(kLaunched * kGradientThreads <= ptx::kRegistersPerSm);
  static_assert(kTurned + kPlain + kTokens <= 3 * kLaunched,
                "a role would wait for ever for registers that no other gives up");
};

enum NamedBarrier { kTokenBarrier = 1, kFirstPanelBarrier };

// As the backward's opening kernel lays them out.
template <int R>
struct StrandWeights {
  fragments::RowTable<R> biases[kMostPanels][2];  // by Side
  float mimo_v[R][kChannels];
};

// A layer is the panels of one slice that a block takes.
struct Work : fragments::GradientWork {
  HeadCursor<const char> dy, states[2], own_products;
  HeadCursor<const float> weights;

  template <int R>
  __device__ __forceinline__ void find(const GradientParams& p, const TileWork& own, uint32_t run) {
    static_assert(sizeof(StrandWeights<R>) == strand_weight_count(R) * sizeof(float));
    locate(p, own, gradient_panels(p.shape), run);
    const uint64_t strands = slices(p.shape), bytes = record_bytes(R, true);
    const Records& records = p.buffers.records;
    const int64_t number = own.record(p, 0, slice);
    dy = {records.tiles + number * bytes, strands * bytes};
    own_products = {dy.first + sizeof(BlockTile<kRows>), strands * bytes};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RecordedStates& from = records.apart[i];
      const int64_t kept_number = number - from.left_out(own.sequence, i) * int64_t(p.heads * strands);
      states[i] = {from.states + kept_number * p.state_bytes, strands * p.state_bytes};
      if (!from.has_ends && (i == 0 ? own.starts_sequence : own.remaining <= kRows / R)) {
        states[i] = {p.buffers.zero_states + blockIdx.x % kZeroStates * p.state_bytes, 0};
      }
    }
    weights = {p.buffers.weights + (first_head * strands + slice) * strand_weight_count(R),
               strands * sizeof(StrandWeights<R>)};
  }
};

// The scores, with queries along the rows.
struct ScoreTile : Tile<kRows> {
  __device__ __forceinline__ void store(int block, const Fragment& fragment, const Place& at) {
    ptx::store_matrices<false>(at_block(offset(16 * at.warp + at.lane % 16, at.lane / 16 * 8), block), fragment.words);
  }
};

// A turn is one head of one tile. Turn t has entry t % n of each array of n.
template <int R>
struct Memory {
  static constexpr int kTokens = kRows / R, kStages = 3;

  struct NoTile {};

  // What is loaded for a turn, but for the states.
  struct Stage {
    Tile<kRows> values;  // V. At rank 1, v arrives here.
    [[no_unique_address]] std::conditional_t<R == 1, NoTile, Tile<kTokens>> raw_values;
    BlockTile<kRows> dy;
    float own_products[R][kRows];
    StrandWeights<R> weights;
    float phases[kBlockAngles];

    __device__ __forceinline__ uint32_t v_address() const {
      if constexpr (R == 1) {
        return values.address();
      } else {
        return raw_values.address();
      }
    }
  };

  Stage stages[kStages];
  ScoreTile scores[2];
  BlockTile<kMostPanels * kColumns> states[2][2];  // S and dS. With one panel, the rows are half as long.
  HeadScalars<R> heads[kStages];
  fragments::WarpSums<R> sums[2][kMostPanels];

  // Of the tile.
  fragments::KeyTile raw_keys[kMostPanels][2];
  fragments::TileRates<R> rates;

  // Of the block.
  Fragment sorting[32];  // by lane
  Work works[kMostGradientTiles];
  int tiles;

  // gradient.cuh has their table.
  Ring<kStages> loaded;
  Ring<2> scores_ready, states_read;
};

}  // namespace mamba3::hopper::gradient
