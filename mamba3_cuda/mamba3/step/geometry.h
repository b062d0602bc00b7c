// How a block of the step kernel covers a head, and its shared memory. Plain C++, shared with the planner.
#pragma once

#include "common/view.h"
#include "mamba3/plan.h"

namespace mamba3::step {

constexpr int kTileRows = 16;      // channels of the state that a warp holds
constexpr int kTileColumns = 128;  // a wider state is two panels, each with its own warps
constexpr int kGroupRanks = 4;     // ranks in one product, whose depth of 8 takes this token and the previous one
constexpr int kMaxRanks = 2 * kGroupRanks;
constexpr int kMaxWarps = 8;
constexpr int kMaxDraft = 16;
constexpr int kVectorBytes = 16;

// Sums that cross warps.
struct alignas(kVectorBytes) Sums {
  float second_panel[kMaxWarps / 2][4][32];
  float warp_squares[kMaxRanks][kMaxWarps];
  float head_squares[kMaxDraft][kMaxRanks];
};

// A token's rotated queries and keys, for one group of ranks and one panel.
struct alignas(kVectorBytes) Operands {
  static constexpr int kKeyPitch = kTileColumns + 2;  // spreads the ranks over the banks

  float queries[kGroupRanks][kTileColumns];
  float keys[kGroupRanks * kKeyPitch + 4][2];  // this token's and the previous one's
};

// What a head reads besides `ssm`, in the order in which it is asked for: what comes from furthest away first.
enum Input : int {
  kPreviousK,
  kPreviousV,
  kPhase,  // from the pool
  kQ,
  kK,
  kV,
  kZ,
  kAngles,  // anew for each token
  kQBias,
  kKBias,
  kMimoV,
  kMimoZ,
  kMimoO,
  kNormWeight,
  kAdt,
  kDt,
  kD,
  kTrap,
  kInputCount
};

// An input's copy in shared memory has room for float32, and rows that start at whole vectors in any dtype.
struct Extent {
  int rows, length;

  constexpr int pitch() const { return ceil_div(length, kVectorBytes / 2) * (kVectorBytes / 2); }
  constexpr int bytes() const { return rows * pitch() * sizeof(float); }
};

constexpr Extent extent_of(Input input, const Shape& s) {
  switch (input) {
    case kPreviousK:
    case kQ:
    case kK:
    case kQBias:
    case kKBias:
      return {s.rank, s.d_state};
    case kMimoV:
    case kMimoZ:
    case kMimoO:
      return {s.rank, s.headdim};
    case kPhase:
    case kAngles:
      return {1, s.angles};
    case kAdt:
    case kDt:
    case kTrap:
      return {1, static_cast<int>(s.seqlen)};
    default:
      return {1, s.headdim};
  }
}

// It depends on the head's shape alone, so a row's result does not depend on the batch.
struct Geometry {
  unsigned panels, rank_groups;
  unsigned panel_warps;  // at least a thread for each column
  unsigned passes;       // over the channels, when a head does not fit in the block's registers

  constexpr explicit Geometry(const Shape& s)
      : panels(ceil_div(s.d_state, kTileColumns)),
        rank_groups(ceil_div(s.rank, kGroupRanks)),
        panel_warps(panels == 1 && s.headdim > kTileRows * kMaxWarps / 2 ? kMaxWarps : kMaxWarps / 2),
        passes(ceil_div<unsigned>(s.headdim, kTileRows * panel_warps)) {}

  constexpr int threads() const { return 32 * panels * panel_warps; }

  // Shared memory holds the sums, the operands, and from here on the inputs.
  constexpr int inputs_offset() const { return sizeof(Sums) + panels * rank_groups * sizeof(Operands); }
};

constexpr int shared_bytes(const Shape& s) {
  int bytes = Geometry(s).inputs_offset();
  for (int input = 0; input < kInputCount; ++input) bytes += extent_of(static_cast<Input>(input), s).bytes();
  return bytes;
}

}  // namespace mamba3::step
