// The side of a step that runs along N: bias, phase and rotation. A thread owns one column, and its neighbour owns the
// column that it is paired with. The landed phase and previous keys are advanced in place, in the pool's dtypes, so a
// draft gives the bits of single steps.
#pragma once

#include <numbers>

#include "mamba3/step/tile.cuh"

namespace mamba3::step {

// In radians, unlike the forward: a round trip through turns at every token would make the phase drift.
template <class Real>
__device__ __forceinline__ float advance_state_angle(float phase, Real angle, Real dt, bool squash) {
  constexpr double kFullTurn = 2 * std::numbers::pi;
  constexpr Real kHigh = kFullTurn, kLow = kFullTurn - kHigh;
  const Real sum = fma(squash ? kHigh / 2 * tanh(angle) : angle, dt, static_cast<Real>(phase));
  const Real turns = floor(sum * (1 / kHigh));
  phase = fma(-turns, kLow, fma(-turns, kHigh, sum));
  // Rounding can land just outside.
  if (phase < 0.f) phase += kTwoPi;
  if (phase >= kTwoPi) phase -= kTwoPi;
  return phase < 0.f || phase >= kTwoPi ? 0.f : phase;
}

// Returns (cos, sin), with the sign of sin that the thread's side of the pair needs.
template <class T>
__device__ __forceinline__ float2 advance_phase(const Program& p, const Place& at, float dt, const Slot& destination) {
  const unsigned pair = at.thread / 2;
  float* const landed = reinterpret_cast<float*>(shared + p.landings[kPhase].offset) + pair;
  float phase = 0.f;
  if (pair < p.angles) {
    phase = advance_state_angle<Precise<T>>(*landed, Landed<T>(p, kAngles)[pair], dt, p.options.squash_angles);
  }
  __syncwarp();
  if (pair < p.angles && at.thread % 2 == 0) {
    *landed = phase;
    if (destination.exists) *p.pool.angle.at<float>(destination.index, at.head, pair) = phase;
  }
  return {__cosf(phase), at.thread % 2 ? __sinf(phase) : -__sinf(phase)};
}

// Fills in the operands, with zeros from N to the end of a panel. `destination` receives the phase and the keys.
template <class T, class Stored>
__device__ __forceinline__ void prepare_columns(const Program& p, const Place& at, float dt, const Slot& destination) {
  if (at.thread >= p.geometry.panels * kTileColumns) return;
  const float2 turn = advance_phase<T>(p, at, dt, destination);
  const bool exists = at.thread < p.d_state, turns = at.thread / 2 < p.angles;
  const unsigned column =
      p.options.interleaved || !exists ? at.thread : at.thread / 2 + at.thread % 2 * (p.d_state / 2);
  const auto rotated = [&](float own) {
    const float partner = __shfl_xor_sync(kAllLanes, own, 1);
    return turns ? fmaf(own, turn.x, partner * turn.y) : exists ? own : 0.f;
  };

  const Landed<T> q(p, kQ), k(p, kK), q_bias(p, kQBias), k_bias(p, kKBias), previous_k(p, kPreviousK);
  const View<4>& pool = p.pool.k;
  const int64_t rank_bytes = pool.stride[1] * previous_k.bytes();
  char* stored =
      static_cast<char*>(pool.data) + pool.offset(destination.index, 0, at.head, column) * previous_k.bytes();
  unsigned index = exists ? column : 0;
#pragma unroll 1
  for (unsigned rank = 0; rank < p.rank; ++rank, index += p.key_pitch, stored += rank_bytes) {
    const float previous = exists ? previous_k[index] : 0.f;
    const float query = q[index] + q_bias[index], biased = k[index] + k_bias[index];
    Operands& to = operands(p, rank, column / kTileColumns);
    to.queries[rank % kGroupRanks][column % kTileColumns] = to_operand<T>(rotated(query));
    const float key = rotated(biased);
    keys_of<Stored>(to, rank)[column % kTileColumns] = {to_operand<T>(key), to_operand<T>(previous)};
    if (exists) previous_k.set(index, key);
    if (exists && destination.exists) previous_k.put(stored, key);
  }
}

}  // namespace mamba3::step
