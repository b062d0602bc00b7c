// Documents do not change how the work is shared out: tiles and pieces lie where they would lie without them. A first
// pass marks the tokens of each tile, and only a tile with a mark leaves the usual loop.
#pragma once

#include "selective_scan/scan.h"

namespace mamba3::selective {

// A bit for each token of a tile. Without cu_seqlens, all but the first are empty.
struct alignas(16) TokenSets {
  uint64_t starts;         // the state before this token does not reach it
  uint64_t opens, closes;  // the first and the last token of a sequence, where its own states enter and leave
  uint64_t outside;        // in no sequence. Each of these is a start, and its inputs count as zeros
};
static_assert(kTile == 64);

struct TileMarks {
  TokenSets sets;
  int sequence[kTile];
};

// `marks` is (batch, tiles).
cudaError_t launch_marks(const Shape& shape, const Packing& packing, TileMarks* marks, cudaStream_t stream);

}  // namespace mamba3::selective
