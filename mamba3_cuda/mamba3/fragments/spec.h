// The sizes of the fragment kernels: the portable path for 16-bit inputs with N up to 128. Plain C++: the planner and
// the kernels share it.
#pragma once

#include "mamba3/scan/geometry.h"

namespace mamba3::fragments {

using namespace scan;

extern const PathSpec kSpec;
extern const Path kPath;  // only in a CUDA build

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kMostPanels = 2;
constexpr int kBundleSize = 32;  // a lane looks at each item
constexpr int kTileBytes = 2 * kRows * kColumns;
static_assert(kRows == 16 * kWarps && kChannels == kRows && kColumns == kRows, "a warp has 16 rows of every product");

// A block needs up to 255 registers a thread, so two fit an SM if its shared memory holds them. This much lets an A100.
constexpr int kMostResidentBlocks = 2, kMostSharedBytes = 81 * 1024;

constexpr int turned_panels(const Shape& shape) { return unsigned(shape.angles + kBlockAngles - 1) / kBlockAngles; }

// Floats in a strand's Weights.
constexpr int weight_count(int rank) { return ((2 * kMostPanels + 3) * rank + 1) * kRows; }

// So many tiles' scalars can be made at once, a lane to a token.
constexpr int clock_teams(int tokens) { return tokens > 32 ? kWarps / 2 : kWarps; }

// The size of SweepMemory, which asserts it.
constexpr int sweep_shared_bytes(int rank) {
  const int tokens = kRows / rank, bands = 2 * kChannels * (tokens < 16 ? 16 : tokens);
  const int scalars = 2 * clock_teams(tokens) * 6 * 4 * tokens, small_parts = 5120;
  return (2 * kMostPanels + 1) * kTileBytes + 2 * bands + 4 * weight_count(rank) + scalars + small_parts;
}

// Floats in a strand's sums over the channels of a tile's rows, under the norm.
constexpr int kNormSums = 2 * kRows;

// The part of a Record that a call has.
constexpr int record_bytes(const Shape& shape, bool with_states) {
  return kTileBytes + with_states * (4 * padded_rank(shape) * kRows + 2 * panels(shape) * kTileBytes);
}

}  // namespace mamba3::fragments
