// A round of the step: up to four tokens, whose operands the block prepares together and each warp then applies to its
// tile of the state. step.cu has the equations and the barriers.
#pragma once

#include "mamba3/step/activations.cuh"
#include "mamba3/step/channels.cuh"
#include "mamba3/step/columns.cuh"

namespace mamba3::step {

// What a member of a quad holds for its token of the round.
struct OwnToken {
  Slot destination;  // of the state after it
  float decay;

  __device__ __forceinline__ Slot destination_after(const Program& p, unsigned token) const {
    return {of_token(p, destination.index, token)};
  }
};

__device__ __forceinline__ Slot destination_of(const Program& p, const Head& at, Slot source, unsigned token) {
  if (token + 1 < p.tokens && !p.stores_every_token) return {};
  return p.out_slots ? slot_at(p, load_index(p.out_slots, at.batch, token)) : source;
}

// From the round's copies, which are under way, to Q and K in shared memory and V in `channels`.
template <class T, class Stored>
__device__ __forceinline__ void prepare_round(const Program& p, const Place& at, const Pass& pass, const Round& round,
                                              const Slot& source, Channels<T>& channels, OwnToken& own, float& phase) {
  const unsigned own_token = round.first + round.index_of(at);
  own.destination = pass.is_dry ? Slot{} : destination_of(p, at, source, own_token);
  land<T>(p, at, round);
  const float dt = Landed<T>(p, kDt, own_token).get(), trap = Landed<T>(p, kTrap, own_token).get();
  own.decay = exp(static_cast<Precise<T>>(Landed<T>(p, kAdt, own_token).get()));
  channels.take(round, sigmoid(trap) * dt, sigmoid(-trap) * dt * own.decay);
#pragma unroll 1
  for (unsigned token = 0; token < round.count; ++token) {
    const Slot destination = own.destination_after(p, token);
    prepare_columns<T, Stored>(p, at, round, token, of_token(p, dt, token), phase,
                               pass.index + 1 == p.geometry.passes ? destination : Slot{});
  }
}

template <class T, class Stored>
__device__ __forceinline__ void advance_token(const Program& p, const Place& at, Tile<T, Stored>& tile,
                                              const Channels<T>& channels, unsigned token, float decay) {
#pragma unroll 1
  for (unsigned first = 0; first < p.rank_groups * kGroupRanks; first += kGroupRanks) {
    float values[4];
    channels.spread(values, token, first + at.member);
    tile.update(p, at, first ? 1.f : decay, values, token, channels.record_of(first + at.member));
  }
}

// The chunked form, at rank 1: tokens take the place of ranks in one read-out and one update.
template <class T, class Stored>
__device__ __forceinline__ void advance_chunk(const Program& p, const Place& at, Tile<T, Stored>& tile,
                                              const Channels<T>& channels, const Round& round, float own_decay,
                                              float (&raw)[4]) {
  const unsigned last = round.count - 1, query_token = min(at.quad / 2, last);
  float scores[4], values[4];
  tile.score(p, at, scores, min(at.quad % kMaxRound, last), query_token);
  tile.read_out(p, at, raw, query_token, 0);
  const float decay = channels.chain(round, own_decay, scores, raw, values);
  tile.update(p, at, decay, values, round.index_of(at), 0);
}

// Takes the tile past a token, or past the round that it ends, and stores the state if it is wanted. `raw` gets h Q.
template <class T, class Stored>
__device__ __forceinline__ void apply_token(const Program& p, const Place& at, Tile<T, Stored>& tile,
                                            const Channels<T>& channels, const Round& round, const OwnToken& own,
                                            unsigned token, bool is_chunk, float (&raw)[4]) {
  if (is_chunk) {
    advance_chunk(p, at, tile, channels, round, own.decay, raw);
  } else {
    advance_token(p, at, tile, channels, token, of_token(p, own.decay, token));
  }
  if (const Slot destination = own.destination_after(p, token)) {
    tile.store(p, at, destination, round.first + token);
    channels.store_values(token, destination);
  }
  // Neighbouring quads take the same rank of the two groups, so that a thread receives the ranks that it owns.
  if (!is_chunk) tile.read_out(p, at, raw, token, channels.record_of(at.quad / 2 + at.quad % 2 * kGroupRanks));
}

}  // namespace mamba3::step
