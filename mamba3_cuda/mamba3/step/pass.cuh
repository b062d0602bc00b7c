// A pass of the step: each warp takes one tile of the state from the pool through all the rounds.
#pragma once

#include "mamba3/step/prefetch.cuh"
#include "mamba3/step/round.cuh"

namespace mamba3::step {

// Returns false, having touched nothing, if the sequence is padding.
template <class T, class Stored>
__device__ __forceinline__ bool run_pass(const Program& p, const Copies& copies, const Head& head, const Pass& pass) {
  // The state of a later sequence keeps the memory busy while the blocks compute.
  const unsigned later_batch = head.batch < p.prefetch_end ? head.batch + p.prefetch_distance : head.batch;
  const Source own(p.slots, head.batch), later(p.slots, later_batch, true);
  Place at(p.geometry, head, pass.index);
  Round round(p, 0);
  // The copies go first: most of them need no slot, and the state is wanted last.
  start_copies(p, copies, head, round, [&] { return own.get(p.slots, head.batch); });
  // The shuffle changes nothing, but shows the compiler that the slot is uniform.
  const Slot source{__shfl_sync(kAllLanes, own.get(p.slots, head.batch).index, 0)};
  if (!source) {
    ptx::wait_for_copies();
    return false;
  }
  if (threadIdx.x + 32 >= blockDim.x && later_batch != head.batch) {
    prefetch_copies(copies, later.get(p.slots, later_batch), head.head);
  }
  Tile<T, Stored> tile;
  tile.fetch(p, at, source);

  Channels<T> channels(p, at);
  OwnToken own_token;
  float phase = 0.f;
  const auto prepare = [&] { prepare_round<T, Stored>(p, at, pass, round, source, channels, own_token, phase); };
  // The first round's is outside the loop, so that the state is still on its way meanwhile.
  prepare();
  if (threadIdx.x + 1 == blockDim.x && later_batch != head.batch) {
    prefetch_head<Stored>(p, later.get(p.slots, later_batch), head.head);
  }
  tile.widen();

#pragma unroll 1
  for (;;) {
    __syncthreads();  // prepared
    at = Place(p.geometry, head, pass.index);
    if (round.end() < p.tokens) start_copies(p, copies, at, Round(p, round.end()), [&] { return source; });

    // As a chunk, a round's sums come in another order. A float32 state promises the bits of single steps instead.
    const bool is_chunk = sizeof(Stored) == 2 && channels.finishes_whole_rounds() && !p.stores_every_token;
    float2 own_raw = {};
#pragma unroll 1
    for (unsigned token = is_chunk ? round.count - 1 : 0; token < round.count; ++token) {
      if (p.round > 1) at = Place(p.geometry, head, pass.index);
      float raw[4] = {};
      if (warp_has_rows(p, at)) apply_token(p, at, tile, channels, round, own_token, token, is_chunk, raw);
      if (is_chunk || channels.is_due(raw, own_raw, round, token)) channels.finish(raw, round, token, pass);
    }

    if (round.end() == p.tokens) return true;
    round = Round(p, ptx::opaque(round.end()));
    prepare();
  }
}

}  // namespace mamba3::step
