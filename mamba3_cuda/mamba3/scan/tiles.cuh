// How the backward numbers tiles, and which of them a block of the gradient kernel takes.
#pragma once

#include "mamba3/scan/backward.h"
#include "mamba3/sequence.cuh"

namespace mamba3::scan {

// Tiles start at their sequence's first token. Giving each packed sequence one spare number keeps the numbers apart.
__device__ __forceinline__ int64_t first_tile_number(const Shape& shape, const Sequence& sequence, int tokens) {
  return shape.packed ? int64_t{sequence.index} + sequence.begin / tokens
                      : int64_t{sequence.row} * ceil_div(static_cast<int>(shape.seqlen), tokens);
}

// One tile, one layer and a chunk of heads.
struct TileWork {
  int64_t tile;
  int sequence, row, token, remaining;  // no tokens remain if no sequence uses the tile's number
  int starts_sequence;
  int part, layer, first_head, heads;

  __device__ __forceinline__ int64_t record(const BackwardContext& p, int step, int slice) const {
    return (tile * p.heads + first_head - p.first_head + step) * slices(p.shape) + slice;
  }
};

// Fills in where `work.tile` lies.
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

__device__ __forceinline__ TileWork find_tile(const BackwardContext& p, int tokens, uint32_t block = blockIdx.x) {
  TileWork work{};
  const Shape& shape = p.shape;
  const uint32_t layers = p.schedule.layers, parts = p.chunks * layers, tile = block / parts;
  work.tile = tile;
  work.part = p.first_chunk * layers + block % parts;
  work.layer = work.part % layers;
  work.first_head = p.schedule.first_head(shape, work.part / layers);
  work.heads = p.schedule.first_head(shape, work.part / layers + 1) - work.first_head;
  locate_tile(work, shape, p.in.cu_seqlens, tokens);
  return work;
}

}  // namespace mamba3::scan
