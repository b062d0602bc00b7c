// The scalar arithmetic of Mamba-3. Phases are kept in turns, in which wrapping is exact.
#pragma once

#include "common/activations.cuh"
#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"

namespace mamba3 {

// A token's base-2 log decay is raised to this before it is summed, or one huge value would swamp its neighbours.
constexpr float kLeastLogDecay = -64.f;

__device__ __forceinline__ float log_decay(float adt) { return ptx::max_nan(adt * kLog2E, kLeastLogDecay); }

// Turns per unit of dt. The phase sums these over the whole sequence, so they need full precision.
__device__ __forceinline__ float squashed_rate(float angle) {
  return 0.5f - ptx::reciprocal(1.f + ptx::exp2(2.f * kLog2E * angle));  // tanh(angle) / 2
}
__device__ __forceinline__ float plain_rate(float angle) { return angle * (1.f / kTwoPi); }

__device__ __forceinline__ float wrap(float turns) { return turns - rintf(turns); }

// The angle of a State, in [0, 2 pi).
__device__ __forceinline__ float to_state_angle(float turns) {
  const float angle = (turns - floorf(turns)) * kTwoPi;
  return angle >= kTwoPi ? 0.f : angle;
}

// `turn` is (cos, sin). The roundings are spelled out so that every kernel gets the same bits.
__device__ __forceinline__ void rotate(float& low, float& high, float2 turn) {
  const float new_low = fmaf(low, turn.x, -__fmul_rn(high, turn.y));
  high = fmaf(low, turn.y, __fmul_rn(high, turn.x));
  low = new_low;
}

// The derivative with respect to turning the pair x, whose gradient is dx.
__device__ __forceinline__ float cross(float x_low, float x_high, float dx_low, float dx_high) {
  return x_low * dx_high - x_high * dx_low;
}

// The columns of a rotary pair.
__device__ __forceinline__ int2 pair_columns(int angle, int d_state, bool interleaved) {
  return interleaved ? int2{2 * angle, 2 * angle + 1} : int2{angle, angle + d_state / 2};
}

}  // namespace mamba3
