#include "selective_scan/documents.h"

#include "common/launch.h"
#include "common/numeric.cuh"

namespace mamba3::selective {
namespace {

struct Params {
  Packing packing;
  int64_t length;
  unsigned tiles;
  TileMarks* marks;
};

// The last sequence that begins at or before the token. Bounds in any order give one that exists.
__device__ __forceinline__ int sequence_of(const Packing& packing, int64_t token) {
  int low = 0;
  for (int high = packing.sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (load_index(packing.cu_seqlens, middle) <= token ? low : high) = middle;
  }
  return low;
}

// A warp marks a tile.
__global__ void __launch_bounds__(32) mark_documents(const __grid_constant__ Params p) {
  const auto& [seq_idx, cu_seqlens, sequences] = p.packing;
  const int64_t row = blockIdx.x / p.tiles;
  TileMarks& marks = p.marks[blockIdx.x];
  TokenSets sets = {};
#pragma unroll
  for (int first = 0; first < kTile; first += 32) {
    const int64_t token = int64_t{blockIdx.x % p.tiles} * kTile + first + threadIdx.x;
    bool changes = false, opens = false, closes = false, outside = false;
    if (seq_idx && token > 0 && token < p.length) {
      changes = load_index(seq_idx, row, token) != load_index(seq_idx, row, token - 1);
    }
    if (cu_seqlens && token < p.length) {
      const int sequence = marks.sequence[first + threadIdx.x] = sequence_of(p.packing, token);
      outside = token < load_index(cu_seqlens, 0) || token >= load_index(cu_seqlens, sequences);
      opens = !outside && (token == 0 || token == load_index(cu_seqlens, sequence));
      closes = !outside && (token + 1 == p.length || token + 1 == load_index(cu_seqlens, sequence + 1));
    }
    const auto bits = [&](bool mine) { return uint64_t{__ballot_sync(kAllLanes, mine)} << first; };
    sets.starts |= bits(changes || opens || outside);
    sets.opens |= bits(opens), sets.closes |= bits(closes), sets.outside |= bits(outside);
  }
  if (threadIdx.x == 0) marks.sets = sets;
}

}  // namespace

cudaError_t launch_marks(const Shape& s, const Packing& packing, TileMarks* marks, cudaStream_t stream) {
  const Params params{packing, s.length, static_cast<unsigned>(s.tiles()), marks};
  return launch(reinterpret_cast<const void*>(mark_documents), {s.batch * s.tiles(), 32}, params, stream);
}

}  // namespace mamba3::selective
