// Everything about a tile that depends on time alone: decays, trapezoid weights and phases.
//
//   gamma_t = sigmoid(trap_t) dt_t        w_t = gamma_t + (1 - sigmoid(trap_t+1)) dt_t+1        cs_t = sum of log decays
//
// One warpgroup computes it. Each warp takes a quarter of the tokens; a lane stands for one of them in the scalars, and
// for one of a block of 32 angles in the phases.
#pragma once

#include "mamba3/algebra.cuh"
#include "mamba3/api.h"
#include "mamba3/hopper/tile.cuh"

namespace mamba3::hopper {

constexpr int kBlockAngles = 32;

// A call without angles still has one block, of rotations by zero.
constexpr int angle_blocks(const Shape& shape) { return shape.angles > kBlockAngles ? 2 : 1; }

template <int kTokens>
struct alignas(16) TokenScalars {
  float cs[kTokens], w[kTokens], gamma[kTokens];
  float from_start[kTokens];  // exp2(cs_t); the last is the decay over the whole tile
  float to_end[kTokens];      // exp2(cs_last - cs_t)
};

// (cos, sin) as float16, whose 11 bits are as many as any operand has.
template <int kTokens, int kPitch = kBlockAngles>
struct alignas(16) Turns {
  uint32_t pairs[kTokens][kPitch];
};

// What the warps tell each other.
struct ClockTotals {
  float phase[2][4][kBlockAngles];
  float decay[2][4];
};

// The tokens that one head sees from a tile's first to the end of the sequence.
struct Stretch {
  int row, head, token, remaining;
};

template <class T, int kTokens>
class Clock {
 public:
  static constexpr int kOwn = kTokens / 4;

  __device__ __forceinline__ Clock(const Shape& shape, const Inputs& in, const Options& options, ClockTotals& totals,
                                   int barrier)
      : shape_(shape), in_(in), options_(options), totals_(totals), barrier_(barrier) {}

  // The fetches only start the loads, which the next `begin_tile` or `sum_phases` will use. Past the end of the
  // sequence all inputs are zero, so that those tokens neither decay, turn nor add.
  __device__ __forceinline__ void fetch_steps(const Stretch& s) {
    const int token = kOwn * at_.warp + at_.lane;
    raw_adt_ = raw_dt_ = raw_trap_ = 0;
    if (at_.lane <= kOwn && token < s.remaining) {
      raw_adt_ = fetch<T>(in_.adt, in_.adt.offset(s.row, s.head, s.token + token));
      raw_dt_ = fetch<T>(in_.dt, in_.dt.offset(s.row, s.head, s.token + token));
      raw_trap_ = fetch<T>(in_.trap, in_.trap.offset(s.row, s.head, s.token + token));
    }
  }

  __device__ __forceinline__ void fetch_angles(const Stretch& s, int block) {
    const int angle = kBlockAngles * block + at_.lane;
    const int count = angle < shape_.angles ? s.remaining - kOwn * at_.warp : 0;
    const int64_t first = in_.angles.offset(s.row, s.token + kOwn * at_.warp, s.head, angle);
    const auto fetch_from = [&](const auto* from) {
      if (count >= kOwn) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i, from += in_.angles.stride[1]) raw_angles_[i] = *from;
      } else {
#pragma unroll
        for (int i = 0; i < kOwn; ++i, from += in_.angles.stride[1]) raw_angles_[i] = i < count ? *from : 0;
      }
    };
    if (in_.angles.element == Element::kFloat32) {
      fetch_from(static_cast<const uint32_t*>(in_.angles.data) + first);
    } else {
      fetch_from(static_cast<const uint16_t*>(in_.angles.data) + first);
    }
  }

  __device__ __forceinline__ void begin_tile() {
    dt_ = decode<T>(in_.dt, raw_dt_);
    gamma_ = sigmoid(decode<T>(in_.trap, raw_trap_)) * dt_;
    w_ = gamma_ + __shfl_down_sync(kAllLanes, dt_ - gamma_, 1);
    cs_ = log_decay(decode<T>(in_.adt, raw_adt_));
#pragma unroll
    for (int distance = 1; distance < kOwn; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, cs_, distance);
      if (at_.lane >= distance) cs_ += earlier;
    }
  }

  // Sums the fetched block of angles over this warp's tokens.
  __device__ __forceinline__ void sum_phases() {
    const auto sum_with = [&](auto rate) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        phases_[i] = sum = fmaf(rate(decode<T>(in_.angles, raw_angles_[i])), __shfl_sync(kAllLanes, dt_, i), sum);
      }
    };
    if (options_.squash_angles) {
      sum_with([](float angle) { return squashed_rate(angle); });
    } else {
      sum_with([](float angle) { return plain_rate(angle); });
    }
  }

  // Joins the warps' sums. Takes the phase at the tile's start and returns the phase at its end.
  __device__ __forceinline__ float exchange(float start) {
    side_ ^= 1;
    totals_.phase[side_][at_.warp][at_.lane] = phases_[kOwn - 1];
    if (at_.lane == kOwn - 1) totals_.decay[side_][at_.warp] = cs_;
    ptx::sync_threads(barrier_, kGroupThreads);
    tile_decay_ = 0;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      if (warp == at_.warp) earlier_phase_ = start, earlier_decay_ = tile_decay_;
      start += totals_.phase[side_][warp][at_.lane];
      tile_decay_ += totals_.decay[side_][warp];
    }
    return wrap(start);
  }

  template <int kPitch>
  __device__ __forceinline__ void write(Turns<kTokens, kPitch>& turns) const {
    const float earlier = wrap(earlier_phase_) * kTwoPi;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float angle = fmaf(phases_[i], kTwoPi, earlier);
      turns.pairs[kOwn * at_.warp + i][at_.lane] = pack<f16>(__cosf(angle), __sinf(angle));
    }
  }

  __device__ __forceinline__ void write(TokenScalars<kTokens>& scalars) const {
    if (at_.lane >= kOwn) return;
    const int token = kOwn * at_.warp + at_.lane;
    const float cs = earlier_decay_ + cs_;
    scalars.cs[token] = cs;
    scalars.w[token] = w_;
    scalars.gamma[token] = gamma_;
    scalars.from_start[token] = ptx::exp2(cs);
    scalars.to_end[token] = ptx::exp2(tile_decay_ - cs);
  }

  __device__ __forceinline__ float tile_decay() const { return tile_decay_; }

 private:
  const Shape& shape_;
  const Inputs& in_;
  const Options& options_;
  ClockTotals& totals_;
  const int barrier_;
  const Place at_;
  int side_ = 0;
  uint32_t raw_adt_, raw_dt_, raw_trap_, raw_angles_[kOwn];
  float dt_, gamma_, w_, cs_, phases_[kOwn];  // the sums start at this warp's first token
  float earlier_phase_, earlier_decay_, tile_decay_;
};

}  // namespace mamba3::hopper
