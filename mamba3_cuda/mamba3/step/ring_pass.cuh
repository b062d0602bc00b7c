// A pass of the step with a ring: each token gets its entry, and is read out from a tile of the State and the entries.
#pragma once

#include "mamba3/step/activations.cuh"
#include "mamba3/step/channels.cuh"
#include "mamba3/step/columns.cuh"
#include "mamba3/step/history.cuh"
#include "mamba3/step/queries.cuh"
#include "mamba3/step/scores.cuh"

namespace mamba3::step {

// Puts Q in shared memory, and the rest of a token in `entry`. `token` counts within the round.
template <class T, class Stored>
__device__ __forceinline__ void record_token(const Program& p, const RingProgram& r, const Place& at,
                                             const History& history, const Round& round, unsigned token, unsigned entry,
                                             float& phase) {
  const float dt = Landed<T>(p, kDt, round.first + token).get();
  Column<T> own(p, at);
  if (own.has_angle()) {
    if (round.first + token == 0) phase = Landed<T>(p, kPhase, own.pair).get();
    own.turn(token, dt, phase);
    if (own.stores_phase()) history.phases(entry)[own.pair] = phase;
  }
  own.find_partners();
  const Landed<T> q(p, kQ, own.index, token), k(p, kK, own.index, token);
  const Landed<T> q_bias(p, kQBias, own.index), k_bias(p, kKBias, own.index);
  const auto rotate = [&](unsigned record) {
    return float2{own.rotated(q.get(record) + q_bias.get(record)), own.rotated(k.get(record) + k_bias.get(record))};
  };
  unsigned key = own.first_rank * r.layout.key + own.index * sizeof(T);
  const auto put = [&](unsigned record, float2 rotated) {
    put_query<T, Stored>(p, token, record, own.index, rotated.x);
    history.stage(p, entry, key, static_cast<T>(rotated.y));
    key += own.rank_step * r.layout.key;
  };
  if (p.fills_warps) {
    // All loads come first, because the compiler would not move one past a store.
    float2 rotated[kGroupRanks];
#pragma unroll
    for (unsigned rank = 0; rank < kGroupRanks; ++rank) {
      if (rank < p.rank) rotated[rank] = rotate(rank * p.rank_bytes);
    }
#pragma unroll
    for (unsigned rank = 0; rank < kGroupRanks; ++rank) {
      if (rank < p.rank) put(rank * p.rank_bytes, rotated[rank]);
    }
  } else {
    own.for_each_rank([&](unsigned record) {
      if (!own.exists) return put_query<T, Stored>(p, token, record, own.index, 0.f);
      put(record, rotate(record));
    });
  }

  // The first warps have had the angles, so these jobs go to the last.
  const unsigned from_end = block_threads(p) - 1 - at.thread;
#pragma unroll 1
  for (unsigned row = from_end; row < p.headdim; row += block_threads(p)) {
    history.stage(p, entry, r.layout.values + row * sizeof(T), *Landed<T>(p, kV, row, token).elements(0));
  }
  // The padding gets copies, so that the memory is given whole lines.
  if (const unsigned offset = r.layout.scalars + from_end * sizeof(EntryScalars); offset < r.layout.entry) {
    const float log_decay = Landed<T>(p, kAdt, round.first + token).get();
    const float trap = Landed<T>(p, kTrap, round.first + token).get();
    history.stage(p, entry, offset, EntryScalars{log_decay, sigmoid(trap) * dt, sigmoid(-trap) * dt, 0.f});
  }
}

// `raw` gets h Q for the span's newest token, as Tile::read_out lays it out. Every warp works out all the scores, eight
// entries of one rank at a time, which leaves them where its next product wants them and needs no barrier.
template <class T, class Stored>
__device__ __forceinline__ void read_out(const Program& p, const RingProgram& r, const Place& at,
                                         const Tile<T, Stored>& tile, const Channels<T>& channels,
                                         const History& history, Span span, unsigned token, float (&raw)[4]) {
  // Neighbouring quads take the same rank of the two groups. With one group they share their loads.
  const unsigned own_rank = at.quad / 2 + at.quad % 2 * (p.rank_groups - 1) * kGroupRanks;
  const Queries<T> queries(p, at, token, channels.record_of(own_rank));
  const Weights<T> weights(r, history, span, at.thread % 32);
  queries.read_out(tile, raw);
#pragma unroll
  for (float& x : raw) x *= weights.decay;
  unsigned first_age = 0;
#pragma unroll 1
  do {
    float values[4];
    weights.weigh(p, at, first_age + 2 * at.member, {1.f, 1.f}, values);
    const T* key = history.at<T>(span.entry_within(r, first_age + at.quad), 0);
    unsigned rank = 0;
#pragma unroll 1
    do {
      const auto shares = channels.value_shares(rank);
      float product[4] = {};
      multiply_add<T>(product, values, queries.score(key));
#pragma unroll
      for (int i = 0; i < 4; ++i) raw[i] = fmaf(product[i], shares[i / 2], raw[i]);
      key += r.layout.key / sizeof(T);
    } while (++rank < p.rank);
  } while ((first_age += 8) < span.count);
}

// A round's outputs in the usual instances. The State goes first, which frees its registers. One product with it serves
// two tokens, in alternate columns.
template <class T, class Stored>
__device__ __forceinline__ void read_out_together(const Program& p, const RingProgram& r, const Place& at,
                                                  const Pass& pass, const Tile<T, Stored>& tile,
                                                  const Channels<T>& channels, const History& history, Span before,
                                                  const Round& round) {
  float2 from_state[kMaxRound] = {};
#pragma unroll
  for (unsigned first = 0; first < kMaxRound; first += 2) {
    if (first >= p.round) break;
    const Queries<T> queries(p, at, min(first + at.quad % 2, round.count - 1), channels.record_of(at.quad / 2));
    float raw[4];
    queries.read_out(tile, raw);
    from_state[first] = {raw[0], raw[2]}, from_state[first + 1] = {raw[1], raw[3]};
  }
  share_round<T>(p, r, at, history, before, round);
#pragma unroll
  for (unsigned token = 0; token < kMaxRound; ++token) {
    if (token < round.count) history.publish(at.thread, before.with_later(r, token + 1).newest);
  }
  const ScoredSum<T> sum(p, r, at, channels);
  __syncthreads();  // scored
  float2 own_raw = {};
#pragma unroll 1
  for (unsigned token = 0; token < round.count; ++token) {
    float raw[4] = {from_state[0].x, 0.f, from_state[0].y, 0.f};
#pragma unroll
    for (unsigned i = 1; i < kMaxRound; ++i) from_state[i - 1] = from_state[i];
    sum.add(before.count + token + 1, token, raw);
    if (channels.is_due(raw, own_raw, round, token)) channels.finish(raw, round, token, pass);
  }
}

// The first round's copies are under way. `kept` is what the ring holds before the first token, and `header`
// the ring's after the last token.
template <class T, class Stored>
__device__ __forceinline__ void run_ring_pass(const Program& p, const RingProgram& r, const Copies& copies,
                                              const Head& head, const Pass& pass, Slot source, const History& history,
                                              Span kept, RingHeader header) {
  Place at(p.geometry, head, pass.index);
  Channels<T> channels(p, at);
  float phase = 0.f;
#pragma unroll 1
  for (Round round(p, 0);; round = Round(p, ptx::opaque(round.end()))) {
    // For each round anew, from L2: held across them, the tile would leave no registers for the rest.
    Tile<T, Stored> tile;
    tile.fetch(p, at, source);
    land<T>(p, at, round);
    if (at.thread == 0) history.header() = header;
#pragma unroll 1
    for (unsigned token = 0; token < round.count; ++token) {
      record_token<T, Stored>(p, r, at, history, round, token, kept.with_later(r, round.first + token + 1).newest,
                              phase);
    }
    channels.take_token(round);
    __syncthreads();  // prepared
    at = Place(p.geometry, head, pass.index);
    if (round.end() < p.tokens) start_copies(p, copies, at, Round(p, round.end()), [&] { return source; });

    const Span before = kept.with_later(r, round.first);
    if (p.fills_warps) {
      read_out_together(p, r, at, pass, tile, channels, history, before, round);
    } else {
      float2 own_raw = {};
#pragma unroll 1
      for (unsigned token = 0; token < round.count; ++token) {
        if (p.round > 1) at = Place(p.geometry, head, pass.index);
        float raw[4] = {};
        if (warp_has_rows(p, at))
          read_out(p, r, at, tile, channels, history, before.with_later(r, token + 1), token, raw);
        if (channels.is_due(raw, own_raw, round, token)) channels.finish(raw, round, token, pass);
      }
    }
    if (round.end() == p.tokens) return;
  }
}

}  // namespace mamba3::step
