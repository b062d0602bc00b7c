// A pass of the step with a ring: each token gets its entry, and is read out from a tile of the State and the entries.
#pragma once

#include "mamba3/step/activations.cuh"
#include "mamba3/step/channels.cuh"
#include "mamba3/step/columns.cuh"
#include "mamba3/step/history.cuh"

namespace mamba3::step {

// Puts Q in shared memory, and the rest of a token in `entry`. `token` counts within the round.
template <class T>
__device__ __forceinline__ void record_token(const Program& p, const RingProgram& r, const Place& at,
                                             const History& history, const Round& round, unsigned token, unsigned entry,
                                             float& phase) {
  const float dt = Landed<T>(p, kDt, round.first + token).get();
  Column<T> own(p, at);
  if (own.has_angle()) {
    own.turn(token, dt, phase);
    if (own.stores_phase()) history.phases(entry)[own.pair] = phase;
  }
  own.find_partners();
  const Landed<T> q(p, kQ, own.index, token), k(p, kK, own.index, token);
  const Landed<T> q_bias(p, kQBias, own.index), k_bias(p, kKBias, own.index);
  unsigned key = own.first_rank * r.layout.key + own.index * sizeof(T);
  own.for_each_rank([&](unsigned record) {
    float& query = queries_of(p, token, record)[own.index];
    if (!own.exists) return void(query = 0.f);
    const float biased_q = q.get(record) + q_bias.get(record), biased_k = k.get(record) + k_bias.get(record);
    query = to_operand<T>(own.rotated(biased_q));
    history.put(entry, key, static_cast<T>(own.rotated(biased_k)));
    key += own.rank_step * r.layout.key;
  });

  // The first warps have had the angles, so these jobs go to the last.
  const unsigned from_end = blockDim.x - 1 - at.thread;
#pragma unroll 1
  for (unsigned row = from_end; row < p.headdim; row += blockDim.x) {
    history.put(entry, r.layout.values + row * sizeof(T), *Landed<T>(p, kV, row, token).elements(0));
  }
  // The padding gets copies, so that the memory is given whole lines.
  if (const unsigned offset = r.layout.scalars + from_end * sizeof(EntryScalars); offset < r.layout.entry) {
    const float log_decay = Landed<T>(p, kAdt, round.first + token).get();
    const float trap = Landed<T>(p, kTrap, round.first + token).get();
    history.put(entry, offset, EntryScalars{log_decay, sigmoid(trap) * dt, sigmoid(-trap) * dt, 0.f});
  }
}

// Each quad gives a key and a query. A thread gets its own query times the two keys that it has in a KeyGroup.
//
// Four columns of the query pass for two rows of the left operand, so they stay in the registers that they were loaded
// into. One product is right in the upper row, and the other in the lower.
template <class T>
__device__ __forceinline__ float2 score(const Program& p, const Place& at, const T* key, const float* query) {
  constexpr unsigned kVector = kVectorBytes / sizeof(T);
  const unsigned first = at.panel * kTileColumns + at.member * kVector;
  float even[4] = {}, odd[4] = {};
#pragma unroll
  for (unsigned column = 0; column < kTileColumns; column += 4 * kVector) {
    const auto exists = [&](unsigned i) { return p.fills_tiles || first + column + i < p.d_state; };
    uint4 words = {};
    if (exists(0)) words = *reinterpret_cast<const uint4*>(key + first + column);
    const auto pair_at = [&](unsigned i) {
      const uint32_t all[4] = {words.x, words.y, words.z, words.w};
      if (!exists(i)) return float2{};
      if constexpr (sizeof(T) == 2) {
        return unpack<T>(all[i / 2]);
      } else {
        return float2{__uint_as_float(all[i]), __uint_as_float(all[i + 1])};
      }
    };
#pragma unroll
    for (unsigned i = 0; i < kVector; i += 4) {
      const float4 q = *reinterpret_cast<const float4*>(query + first + column + i);
      const float2 left = pair_at(i), right = pair_at(i + 2);
      multiply_add<T>(even, {q.x, q.y, q.z, q.w}, {left.x, right.x});
      multiply_add<T>(odd, {q.x, q.y, q.z, q.w}, {left.y, right.y});
    }
  }
  return {to_operand<T>(even[0] + odd[2]), to_operand<T>(even[1] + odd[3])};
}

// `raw` gets h Q for the span's newest token, as Tile::read_out lays it out. Every warp works out all the scores, which
// leaves them where its next product wants them, and needs no barrier.
template <class T, class Stored>
__device__ __forceinline__ void read_out(const Program& p, const RingProgram& r, const Place& at, Tile<T, Stored> tile,
                                         const Channels<T>& channels, const History& history, Span span, unsigned token,
                                         float (&raw)[4]) {
  const unsigned record = channels.record_of(at.quad / 2 + at.quad % 2 * kGroupRanks);
  const Weights<T> weights(r, history, span, at.thread % 32);
  tile.widen();
  tile.read_out(p, at, raw, token, record);
#pragma unroll
  for (float& x : raw) x *= weights.decay;
  const auto shares_of = [&](unsigned rank) { return channels.value_shares(rank); };
  for_each_key_group(p, r, at, history, span, weights, shares_of, [&](KeyGroup group, const float (&values)[4]) {
    const T* const key = group.key_at<T>(p, r, history, span, at.quad);
    multiply_add<T>(raw, values, score(p, at, key, queries_of(p, token, record)));
  });
}

// The first round's copies are under way. `kept` is what the ring holds before the first token, `phase` the thread's
// share of the phase there, and `header` the ring's after the last token.
template <class T, class Stored>
__device__ __forceinline__ void run_ring_pass(const Program& p, const RingProgram& r, const Copies& copies,
                                              const Head& head, const Pass& pass, Slot source, const History& history,
                                              Span kept, float phase, RingHeader header) {
  Place at(p.geometry, head, pass.index);
  Tile<T, Stored> tile;
  tile.fetch(p, at, source);
  Channels<T> channels(p, at);
#pragma unroll 1
  for (Round round(p, 0);; round = Round(p, ptx::opaque(round.end()))) {
    land<T>(p, at, round);
    if (at.thread == 0) history.header() = header;
    channels.take_token(round);
#pragma unroll 1
    for (unsigned token = 0; token < round.count; ++token) {
      record_token<T>(p, r, at, history, round, token, kept.with_later(r, round.first + token + 1).newest, phase);
    }
    __syncthreads();  // prepared
    at = Place(p.geometry, head, pass.index);
    if (round.end() < p.tokens) start_copies(p, copies, at, Round(p, round.end()), [&] { return source; });

    float2 own_raw = {};
#pragma unroll 1
    for (unsigned token = 0; token < round.count; ++token) {
      if (p.round > 1) at = Place(p.geometry, head, pass.index);
      float raw[4] = {};
      if (warp_has_rows(p, at)) {
        read_out(p, r, at, tile, channels, history, kept.with_later(r, round.first + token + 1), token, raw);
      }
      if (channels.is_due(raw, own_raw, round, token)) channels.finish(raw, round, token, pass);
    }
    if (round.end() == p.tokens) return;
  }
}

}  // namespace mamba3::step
