// The side of a step that runs along N: bias, phase and rotation. A thread owns one column, and its neighbour owns the
// column that it is paired with. The landed previous keys are replaced in place, in the pool's dtype, so that a draft
// gives the bits of single steps.
#pragma once

#include <numbers>

#include "mamba3/step/tile.cuh"

namespace mamba3::step {

// In radians, unlike the forward: a round trip through turns at every token would make the phase drift.
//
// Rounded to nearest, a steady advance would err the same way at every token. So it is moved by less than half of the
// phase's spacing, by an amount that follows from the phase's bits, and the errors add up only as noise does.
template <class Real>
__device__ __forceinline__ float advance_state_angle(float phase, Real angle, Real dt, bool squash) {
  constexpr double kFullTurn = 2 * std::numbers::pi;
  constexpr Real kHigh = kFullTurn, kLow = kFullTurn - kHigh;
  const Real rate = squash ? kHigh / 2 * tanh(angle) : angle;
  const Real turns = floor(fma(rate, dt, static_cast<Real>(phase)) * (1 / kHigh));
  const Real start = fma(-turns, kHigh, static_cast<Real>(phase));
  const float binade = __uint_as_float(__float_as_uint(static_cast<float>(start)) & 0x7f800000u);
  const uint32_t bits = __float_as_uint(phase), noise = bits * (bits * 0x9e3779b9u + 0x45d9f3bu);
  const float share = __uint_as_float(noise >> 9 | 0x3f800001u) - 1.5f;
  phase = start + fma(rate, dt, fma(-turns, kLow, static_cast<Real>(share * (binade * 0x1p-23f))));
  // Rounding can land just outside.
  if (phase < 0.f) phase += kTwoPi;
  if (phase >= kTwoPi) phase -= kTwoPi;
  return phase < 0.f || phase >= kTwoPi ? 0.f : phase;
}

// A thread's column of Q and K, and its rotation.
template <class T>
class Column {
 public:
  // With twice as many threads as columns, the upper half takes the odd ranks.
  __device__ __forceinline__ Column(const Program& p, const Place& at) : p_(p) {
    const unsigned width = p.geometry.panels * kTileColumns;
    rank_step = block_threads(p) > width ? 2 : 1, first_rank = !p.fills_warps && at.thread >= width;
    const unsigned position = at.thread - first_rank * width;
    pair = position / 2, exists = p.fills_tiles || position < p.d_state, is_upper_ = position % 2;
    index = p.options.interleaved || !exists ? position : pair + is_upper_ * (p.d_state / 2);
  }

  __device__ __forceinline__ bool has_angle() const { return pair < p_.angles; }

  // One of the threads that share a pair does.
  __device__ __forceinline__ bool stores_phase() const { return !is_upper_ && first_rank == rank_step - 1; }

  // `token` counts within the round.
  __device__ __forceinline__ void turn(unsigned token, float dt, float& phase) {
    const float angle = Landed<T>(p_, kAngles, pair, token).get();
    phase = advance_state_angle<Precise<T>>(phase, angle, dt, p_.options.squash_angles);
    own_share_ = __cosf(phase), partner_share_ = is_upper_ ? __sinf(phase) : -__sinf(phase);
  }

  // For the whole warp, before those whose columns exist call `rotated`.
  __device__ __forceinline__ void find_partners() {
    lanes_ = p_.fills_tiles ? kAllLanes : __ballot_sync(kAllLanes, exists);
  }

  __device__ __forceinline__ float rotated(float own) const {
    return fmaf(own, own_share_, __shfl_xor_sync(lanes_, own, 1) * partner_share_);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_rank(Visit visit) const {
    const unsigned end = p_.rank * p_.rank_bytes;
#pragma unroll 1
    for (unsigned record = first_rank * p_.rank_bytes; record < end; record += rank_step * p_.rank_bytes) visit(record);
  }

  unsigned index, pair, first_rank, rank_step;
  bool exists;

 private:
  const Program& p_;
  bool is_upper_;
  float own_share_ = 1.f, partner_share_ = 0.f;
  unsigned lanes_;
};

// Fills in the operands, with zeros from N to the end of a panel. `destination` receives the phase and the keys.
// `token` counts within the round.
template <class T, class Stored>
__device__ __forceinline__ void prepare_columns(const Program& p, const Place& at, const Round& round, unsigned token,
                                                float dt, float& phase, Slot destination) {
  Column<T> own(p, at);
  if (own.has_angle()) {
    if (round.first + token == 0) phase = Landed<T>(p, kPhase, own.pair).get();
    own.turn(token, dt, phase);
    if (destination && own.stores_phase()) *p.pool.angle.at<float>(destination.index, at.head, own.pair) = phase;
  }
  own.find_partners();

  const unsigned column = own.index;
  const auto for_each_rank = [&](auto visit) {
    own.for_each_rank([&](unsigned record) {
      visit(record, queries_of(p, token, record)[column], keys_of(p, token, record)[key_position<Stored>(column)]);
    });
  };
  if (!own.exists) return for_each_rank([](unsigned, float& query, float2& key) { query = 0.f, key = {}; });

  const Landed<T> q(p, kQ, column, token), k(p, kK, column, token);
  const Landed<T> q_bias(p, kQBias, column), k_bias(p, kKBias, column), previous(p, kPreviousK, column);
  const View<4>& pool = p.pool.k;
  char* stored = static_cast<char*>(pool.data) +
                 pool.offset(destination.index, own.first_rank, at.head, column) * previous.bytes();
  const int64_t stored_step = pool.stride[1] * (own.rank_step * previous.bytes());
  for_each_rank([&](unsigned record, float& query_operand, float2& key_operand) {
    const float previous_key = previous.get(record);
    const float biased_q = q.get(record) + q_bias.get(record), biased_k = k.get(record) + k_bias.get(record);
    const float query = own.rotated(biased_q), key = own.rotated(biased_k);
    query_operand = to_operand<T>(query);
    key_operand = {to_operand<T>(key), to_operand<T>(previous_key)};
    previous.set(record, key);
    if (destination) previous.put(stored, key);
    stored += stored_step;
  });
}

}  // namespace mamba3::step
