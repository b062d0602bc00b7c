// What the backward's sweeps record about each tile of each strand.
#pragma once

#include "mamba3/fragments/kernels.h"
#include "mamba3/fragments/tile.cuh"

namespace mamba3::fragments {

// Channels are the rows of every tile here, as in the sweeps' accumulators. Only the first record_bytes exist.
template <int R>
struct Record {
  Tile dy;                       // the gradient of Y, before the gate
  float own_products[R][kRows];  // Q . K within a token, by the key's rank and the query's row
  Tile states[kMostPanels][2];   // S at the tile's start, and dS at its end

  static __device__ __forceinline__ Record& of(const Records& records, const Sizes& sizes, uint32_t number) {
    static_assert(sizeof(Record) == record_bytes({.d_state = kMostPanels * kColumns, .rank = R}, true));
    return element_at<Record>(records.tiles, number, sizes.record_bytes);
  }
};

constexpr int kRecordedPhaseBytes = sizeof(float) * angle_pitch(kMostPanels * kColumns);

// In turns, at the tile's start.
__device__ __forceinline__ float& recorded_phase(const Records& records, uint32_t number, int angle) {
  return element_at<float>(records.phases + angle, number, kRecordedPhaseBytes);
}

// Calls kBytes into L2, a line to a thread.
template <int kBytes>
__device__ __forceinline__ void prefetch_lines(const void* from, const Place& at) {
  static_assert(kBytes <= 128 * kThreads);
  if (128 * at.thread < kBytes) ptx::prefetch(static_cast<const char*>(from) + 128 * at.thread);
}

}  // namespace mamba3::fragments
