// The sizes in which every path cuts up a scan. Plain C++: the planner and the kernels share it.
#pragma once

#include "common/view.h"
#include "mamba3/shape.h"

namespace mamba3::scan {

struct PathSpec;  // path.h
struct Path;      // paths.h

constexpr int kRows = 64;      // of a tile: ranks times tokens, ranks outermost
constexpr int kChannels = 64;  // a head is scanned in slices of this many channels; a strand is one slice of one head
constexpr int kBlockAngles = 32;            // angles are taken in blocks, a lane to each
constexpr int kColumns = 2 * kBlockAngles;  // of N in a panel

// The ranks that a tile has room for. The rows of those that the call lacks are zero.
constexpr int padded_rank(const Shape& shape) { return shape.rank > 4 ? 8 : shape.rank == 3 ? 4 : shape.rank; }
constexpr int tile_tokens(const Shape& shape) { return kRows / padded_rank(shape); }
// For packed sequences an upper bound: tiles.cuh gives each a spare number.
constexpr int64_t tile_count(const Shape& shape) {
  const int64_t tokens = tile_tokens(shape);
  return shape.packed ? shape.sequences + shape.seqlen / tokens : shape.batch * ceil_div(shape.seqlen, tokens);
}
constexpr int slices(const Shape& shape) { return unsigned(shape.headdim + kChannels - 1) / kChannels; }
constexpr int panels(const Shape& shape) { return unsigned(shape.d_state + kColumns - 1) / kColumns; }
// P and N as the workspace holds them.
constexpr int padded_channels(const Shape& shape) { return slices(shape) * kChannels; }
constexpr int padded_columns(const Shape& shape) { return panels(shape) * kColumns; }

// The elements that a row takes, or a half of one, when it is read 16 bytes at a time.
constexpr int whole_vectors(int elements) { return unsigned(elements + 7) / 8 * 8; }

// A call without angles still has one block, of rotations by zero.
constexpr int angle_blocks(const Shape& shape) {
  return shape.angles > kBlockAngles ? unsigned(shape.angles + kBlockAngles - 1) / kBlockAngles : 1;
}
// The room for a strand's phases in the workspace.
constexpr int angle_pitch(int d_state) { return d_state > 128 ? 128 : 64; }

constexpr int element_bytes(const Shape& shape) { return bytes_of(shape.dtype); }

// Floats in a strand's weights, as the backward's opening kernel lays them out for a padded rank: the biases of two
// panels, by panel, side, pair, rank and half; then mimo_v. For bfloat16, each pair of that is split into a packed pair
// and a packed pair of what rounding took from it.
constexpr int strand_bias_count(int rank) { return 2 * 2 * kColumns * rank; }
constexpr int strand_weight_count(int rank) { return strand_bias_count(rank) + kChannels * rank; }

}  // namespace mamba3::scan
