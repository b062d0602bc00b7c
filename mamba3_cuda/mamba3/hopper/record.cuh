// What the backward's sweeps record about each tile of each strand.
#pragma once

#include "mamba3/hopper/tile.cuh"
#include "mamba3/scan/scalars.cuh"

namespace mamba3::hopper {

// Q . K within a token, for the two query rows of a row of lanes.
template <int R>
struct alignas(R == 1 ? 8 : 16) OwnProducts {
  float of[R][2];  // by the key's rank
};

// Channels are the rows of its tiles, as in the sweeps' accumulators. If the gradient kernel will not run, it ends
// after dY. S and dS are RecordedStates, each a BlockTile.
template <int R>
struct TileRecord {
  BlockTile<kRows> dy;  // the gradient of Y, before the norm and the gate
  OwnProducts<R> own_products[kRows / 2];
  Scalars<kRows / R> scalars;
};
static_assert(sizeof(TileRecord<4>) == record_bytes(4, true) && sizeof(BlockTile<kRows>) == record_bytes(4, false));

// Where a lane's word goes in each block of a state. The gradient kernel needs the halves of a pair in different
// registers. Interleaved pairs are whole words, which ldmatrix cannot transpose, so they are transposed here: a row of
// 16 bytes has one pair of the four even channels, or of the four odd ones.
__device__ __forceinline__ uint32_t state_slot(bool interleaved, const Place& at) {
  return interleaved ? 8 * at.c + 4 * (at.g % 2) + at.g / 2 : at.lane;
}

}  // namespace mamba3::hopper
