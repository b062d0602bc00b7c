// A fold: the State takes in tokens of the ring. It is the only write of the State, and leaves an ordinary one.
#pragma once

#include <array>

#include "mamba3/step/history.cuh"
#include "mamba3/step/tile.cuh"

namespace mamba3::step {

template <class T, class Stored>
__device__ __forceinline__ void fold_tile(const Program& p, const RingProgram& r, const Place& at,
                                          const History& history, Span span, Slot source, Slot destination) {
  Tile<T, Stored> tile;
  tile.fetch(p, at, source);
  const Weights<T> weights(r, history, span, at.thread % 32);
  tile.widen();
  const auto shares_of = [&](unsigned rank) {
    const auto share = [&](int half) { return load_or<T>(1.f, r.mimo_v, at.head, rank, at.row_within(p, half)); };
    return std::array{share(0), share(1)};
  };
  for_each_key_group(p, r, at, history, span, weights, shares_of, [&](KeyGroup group, const float (&values)[4]) {
    const unsigned first = at.panel * kTileColumns + tile.first_key(at);
    const T* const newer = group.key_at<T>(p, r, history, span, 2 * at.member) + first;
    const T* const older = group.key_at<T>(p, r, history, span, 2 * at.member + 1) + first;
    tile.update(group.first_age + group.first_rank ? 1.f : weights.decay, values, [&](unsigned column) {
      if (!p.fills_tiles && first + column >= p.d_state) return float2{};
      return float2{static_cast<float>(newer[column]), static_cast<float>(older[column])};
    });
  });
  tile.store(p, at, destination, 0);
}

// The span must be there to be read. A thread stores the tiles that it fetches, so it may fetch them again at once.
template <class T, class Stored>
__device__ __forceinline__ void fold(const Program& p, const RingProgram& r, const Head& head, const History& history,
                                     Span span, Slot source, Slot destination) {
#pragma unroll 1
  for (unsigned pass = 0; pass < p.geometry.passes; ++pass) {
    const Place at(p.geometry, head, pass);
    if (warp_has_rows(p, at)) fold_tile<T, Stored>(p, r, at, history, span, source, destination);
  }
  const unsigned thread = ptx::opaque(threadIdx.x), row = destination.index;
  if (thread < p.angles) *p.pool.angle.at<float>(row, head.head, thread) = history.phases(span.newest)[thread];
#pragma unroll 1
  for (unsigned i = thread; i < p.headdim; i += blockDim.x) {
    store<T>(history.at<T>(span.newest, r.layout.values)[i], p.pool.v, row, head.head, i);
  }
#pragma unroll 1
  for (unsigned rank = 0; rank < p.rank && thread < p.d_state; ++rank) {
    store<T>(history.at<T>(span.newest, rank * r.layout.key)[thread], p.pool.k, row, rank, head.head, thread);
  }
}

}  // namespace mamba3::step
