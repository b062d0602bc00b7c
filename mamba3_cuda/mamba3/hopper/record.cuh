// What the backward's sweeps record about each tile of each strand, and how tiles are numbered.
#pragma once

#include "mamba3/hopper/tile.cuh"
#include "mamba3/sequence.cuh"

namespace mamba3::hopper {

// Channels are rows in all three, as in the sweeps' accumulators.
template <int N>
struct TileRecord {
  BlockTile<N> states[2];  // S at the tile's start, and dS at its end
  BlockTile<kRows> dy;     // the gradient of Y, before the norm and the gate
};
static_assert(sizeof(TileRecord<64>) == record_bytes(64) && sizeof(TileRecord<128>) == record_bytes(128));

// Tiles start at their sequence's first token. Giving each packed sequence one spare number keeps the numbers apart.
__device__ __forceinline__ int64_t first_tile_number(const Shape& shape, const Sequence& sequence, int tokens) {
  return shape.packed ? int64_t{sequence.index} + sequence.begin / tokens
                      : int64_t{sequence.row} * ceil_div(static_cast<int>(shape.seqlen), tokens);
}

}  // namespace mamba3::hopper
