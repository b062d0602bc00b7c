// A fold: the State takes in tokens of the ring. It is the only write of the State, and leaves an ordinary one.
#pragma once

#include "mamba3/step/history.cuh"
#include "mamba3/step/tile.cuh"

namespace mamba3::step {

// A 16-bit state is folded in halves of a tile. Widened whole, it would need more registers than the step does.
template <class Stored>
constexpr int kFoldColumns = kTileColumns * sizeof(Stored) / sizeof(float);

// One product takes eight keys: eight entries at rank 1, and otherwise two entries by four ranks.
template <class T, class Stored>
__device__ __forceinline__ void fold_tile(const Program& p, const RingProgram& r, const Place& at,
                                          const History& history, Span span, Slot source, Slot destination) {
  Tile<T, Stored, kFoldColumns<Stored>> tile;
  tile.fetch(p, at, source);
  const Weights<T> weights(r, history, span, at.thread % 32);
  float decay = weights.decay;
  tile.widen();
#pragma unroll 1
  for (unsigned first_rank = 0; first_rank < p.rank_groups * kGroupRanks; first_rank += kGroupRanks) {
    const unsigned wanted = p.rank == 1 ? 0 : first_rank + at.member, rank = min(wanted, p.rank - 1);
    const auto share = [&](int half) {
      return wanted < p.rank ? load_or<T>(1.f, r.mimo_v, at.head, rank, at.row_within(p, half)) : 0.f;
    };
    const std::array shares{share(0), share(1)};
#pragma unroll 1
    for (unsigned first_age = 0; first_age < span.count; first_age += p.rank == 1 ? 8 : 2, decay = 1.f) {
      const unsigned age = first_age + (p.rank == 1 ? 2 * at.member : 0);
      float values[4];
      weights.weigh(p, at, age, shares, values);
      const auto keys = [&](unsigned of) { return history.at<T>(span.entry_within(r, of), rank * r.layout.key); };
      tile.update(p, at, decay, values, keys(age), keys(age + 1));
    }
  }
  tile.store(p, at, destination, 0);
}

// The span must be there to be read. A thread stores the tiles that it fetches, so it may fetch them again at once.
template <class T, class Stored>
__device__ __forceinline__ void fold(const Program& p, const RingProgram& r, const Head& head, const History& history,
                                     Span span, Slot source, Slot destination) {
  constexpr unsigned kPieces = kTileColumns / kFoldColumns<Stored>;
#pragma unroll 1
  for (unsigned i = 0; i < p.geometry.passes * kPieces; ++i) {
    Place at(p.geometry, head, i / kPieces);
    at.panel = at.panel * kPieces + i % kPieces;
    if (warp_has_rows(p, at)) fold_tile<T, Stored>(p, r, at, history, span, source, destination);
  }
  const unsigned thread = ptx::opaque(threadIdx.x), row = destination.index;
  if (thread < p.angles) *p.pool.angle.at<float>(row, head.head, thread) = history.phases(span.newest)[thread];
#pragma unroll 1
  for (unsigned i = thread; i < p.headdim; i += block_threads(p)) {
    store<T>(history.at<T>(span.newest, r.layout.values)[i], p.pool.v, row, head.head, i);
  }
#pragma unroll 1
  for (unsigned rank = 0; rank < p.rank && thread < p.d_state; ++rank) {
    store<T>(history.at<T>(span.newest, rank * r.layout.key)[thread], p.pool.k, row, rank, head.head, thread);
  }
}

}  // namespace mamba3::step
