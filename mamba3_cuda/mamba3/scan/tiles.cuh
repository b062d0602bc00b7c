// How the backward numbers tiles, and which of them a block of the gradient kernel takes.
#pragma once

#include "mamba3/scan/backward.h"
#include "mamba3/sequence.cuh"

namespace mamba3::scan {

// The number of a tile's records. Tiles start at their sequence's first token. Giving each packed sequence one spare
// number keeps the numbers apart.
__device__ __forceinline__ int64_t first_tile_number(const Shape& shape, const Sequence& sequence, int tokens) {
  return shape.packed ? int64_t{sequence.index} + sequence.begin / tokens
                      : int64_t{sequence.row} * ceil_div(static_cast<int>(shape.seqlen), tokens);
}

// One tile, one layer and a chunk of heads.
struct TileWork {
  int64_t tile;                         // among those that are used
  int64_t number;                       // as first_tile_number counts
  int sequence, row, token, remaining;  // no tokens remain after the last tile that is used
  int starts_sequence;
  int part, layer, first_head, heads;

  __device__ __forceinline__ int64_t record(const BackwardContext& p, int step, int slice) const {
    return (number * p.heads + first_head - p.first_head + step) * slices(p.shape) + slice;
  }
};

// Fills in where a tile lies, if `work.tile` is its number. No tokens remain if no sequence uses that.
__device__ __forceinline__ void locate_tile(TileWork& work, const Shape& shape, const View<1>& cu_seqlens, int tokens) {
  if (shape.sequences == 0) return;
  const Sequences sequences{shape, cu_seqlens};
  const Sequence sequence =
      shape.packed ? sequences.last_where([&](int index, int begin) { return index + begin / tokens <= work.tile; })
                   : sequences[uint32_t(work.tile) / ceil_div(static_cast<int>(shape.seqlen), tokens)];
  const int64_t offset = (work.tile - first_tile_number(shape, sequence, tokens)) * tokens;
  if (offset < 0 || offset >= sequence.length()) return;
  work.sequence = sequence.index, work.row = sequence.row;
  work.token = sequence.begin + offset, work.remaining = sequence.length() - offset;
  work.starts_sequence = offset == 0;
}

// Fills in where the backward's `work.tile` lies.
__device__ __forceinline__ void place_tile(TileWork& work, const BackwardContext& p, int tokens) {
  if (p.shape.packed) {
    const ListedTile listed = p.buffers.listed_tiles[work.tile];
    work.sequence = listed.sequence, work.row = 0, work.token = listed.token, work.remaining = listed.remaining;
    work.starts_sequence = listed.starts_sequence;
    work.number = int64_t{listed.sequence} + listed.token / tokens;
  } else {
    const uint32_t tile = work.tile, row_tiles = ceil_div(static_cast<int>(p.shape.seqlen), tokens);
    work.sequence = work.row = tile / row_tiles, work.token = tile % row_tiles * tokens;
    work.remaining = p.shape.seqlen - work.token, work.starts_sequence = work.token == 0;
    work.number = tile;
  }
}

__device__ __forceinline__ TileWork find_tile(const BackwardContext& p, int tokens, uint32_t block = blockIdx.x) {
  TileWork work{};
  const Shape& shape = p.shape;
  const uint32_t layers = p.schedule.layers, parts = p.chunks * layers, tile = block / parts;
  work.tile = tile;
  work.part = p.first_chunk * layers + block % parts;
  work.layer = work.part % layers;
  work.first_head = p.schedule.first_head(shape, work.part / layers);
  work.heads = p.schedule.first_head(shape, work.part / layers + 1) - work.first_head;
  place_tile(work, p, tokens);
  return work;
}

}  // namespace mamba3::scan
