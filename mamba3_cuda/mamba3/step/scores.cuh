// The entries' part of a read-out, for the ring's usual instances. All warps need the same scores and weights, so they
// share out the work and meet in shared memory. The bits are those of a warp that works alone (ring_pass.cuh).
#pragma once

#include "mamba3/step/channels.cuh"
#include "mamba3/step/history.cuh"
#include "mamba3/step/queries.cuh"

namespace mamba3::step {

// `token` counts within the round.
__device__ __forceinline__ ScoredEntries& scored(const Program& p, const RingProgram& r, unsigned token,
                                                 unsigned first_age) {
  return reinterpret_cast<ScoredEntries*>(shared + r.scores)[first_age / kScoredEntries * p.round + token];
}

template <class T>
__device__ __forceinline__ void share_weights(const Program& p, const RingProgram& r, const Place& at,
                                              const History& history, Span span, unsigned token) {
  const unsigned age = at.thread % 32, first_age = age / kScoredEntries * kScoredEntries;
  const Weights<T> weights(r, history, span, age);
  if (first_age >= span.count) return;
  ScoredEntries& entries = scored(p, r, token, first_age);
  entries.values[age - first_age] = {weights.own, r.mirror + span.entry_within(r, age) * r.layout.entry};
  if (age == 0) entries.decay = weights.decay;
}

// With the keys of up to kRanks ranks.
template <class T, unsigned kRanks>
__device__ __forceinline__ void share_scores(const Program& p, const RingProgram& r, const Place& at,
                                             const History& history, Span span, unsigned token, unsigned first_rank) {
  const Queries<T> queries(p, at, token, min(at.quad / 2, p.rank - 1) * p.rank_bytes);
  unsigned first_age = 0;
#pragma unroll 1
  do {
    const T* const keys = history.at<T>(span.entry_within(r, first_age + at.quad), first_rank * r.layout.key);
    float2 scores[kRanks];
#pragma unroll
    for (unsigned i = 0; i < kRanks; ++i) {
      if (i < p.rank) scores[i] = queries.score(keys + i * p.d_state);
    }
#pragma unroll
    for (unsigned i = 0; i < kRanks; ++i) {
      const unsigned rank = first_rank + i;
      if (i < p.rank && at.quad % 2 == rank % 2) {
        reinterpret_cast<float2*>(scored(p, r, token, first_age).scores[rank / 2])[at.thread % 32] = scores[i];
      }
    }
  } while ((first_age += kScoredEntries) < span.count);
}

// A warp takes a token of a draft, or a rank of the only token's keys. `before` is what the ring holds before the
// round.
template <class T>
__device__ __forceinline__ void share_round(const Program& p, const RingProgram& r, const Place& at,
                                            const History& history, Span before, const Round& round) {
  const unsigned warp = __shfl_sync(kAllLanes, at.warp, 0);  // shows the compiler that it is uniform
  if (p.round == 1) {
    if (warp == kGroupRanks - 1) share_weights<T>(p, r, at, history, before.with_later(r, 1), 0);
    if (warp < p.rank) share_scores<T, 1>(p, r, at, history, before.with_later(r, 1), 0, warp);
  } else if (warp < round.count) {
    share_weights<T>(p, r, at, history, before.with_later(r, warp + 1), warp);
    share_scores<T, kGroupRanks>(p, r, at, history, before.with_later(r, warp + 1), warp, 0);
  }
}

// A warp's own part, in which a product takes two ranks of keys.
template <class T>
class ScoredSum {
 public:
  __device__ __forceinline__ ScoredSum(const Program& p, const RingProgram& r, const Place& at,
                                       const Channels<T>& channels)
      : p_(p), r_(r), at_(at) {
#pragma unroll
    for (unsigned rank = 0; rank < kGroupRanks; ++rank) shares_[rank] = channels.value_shares(rank);
  }

  // `raw` goes from the State times Q to the state after `count` entries times Q.
  __device__ __forceinline__ void add(unsigned count, unsigned token, float (&raw)[4]) const {
    raw[0] *= scored(p_, r_, token, 0).decay, raw[2] *= scored(p_, r_, token, 0).decay;
    unsigned first_age = 0;
#pragma unroll 1
    do {
      const ScoredEntries& entries = scored(p_, r_, token, first_age);
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [weight, entry] = entries.values[2 * at_.member + i / 2];
        const T v = reinterpret_cast<const T*>(shared + entry + r_.layout.values)[at_.row + i % 2 * 8];
        values[i] = to_operand<T>(static_cast<float>(v) * weight);
      }
#pragma unroll
      for (unsigned first = 0; first < kGroupRanks; first += 2) {
        if (first >= p_.rank) break;
        float product[4] = {};
        multiply_add<T>(product, values, reinterpret_cast<const float2*>(entries.scores[first / 2])[at_.thread % 32]);
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) {
          float& sum = raw[i / 2 * 2];
          if (first + i % 2 < p_.rank) sum = fmaf(product[i], shares_[first + i % 2][i / 2], sum);
        }
      }
    } while ((first_age += kScoredEntries) < count);
  }

 private:
  const Program& p_;
  const RingProgram& r_;
  const Place& at_;
  std::array<float, 2> shares_[kGroupRanks];
};

}  // namespace mamba3::step
