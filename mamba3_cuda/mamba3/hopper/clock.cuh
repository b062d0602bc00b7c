// Everything about a tile that depends on time alone: decays, trapezoid weights and phases.
//
//   gamma_t = sigmoid(trap_t) dt_t
//   w_t     = gamma_t + (1 - sigmoid(trap_t+1)) dt_t+1
//   cs_t    = sum of the tile's log decays up to t
//
// One warp makes the scalars, and each of four makes the phases of eight angles. So all sums along time stay in a warp.
#pragma once

#include "mamba3/algebra.cuh"
#include "mamba3/hopper/tile.cuh"
#include "mamba3/hopper/timeline.cuh"
#include "mamba3/scan/scalars.cuh"

namespace mamba3::hopper {

// (cos, sin) as float16, whose 11 bits are as many as any operand has. float32 would spare the unpacking, but took as
// long on an H200.
template <int kTokens>
struct alignas(16) Turns {
  uint32_t pairs[kTokens][kBlockAngles];

  // The four quarters of the tokens are written at once, to different banks. Four tokens are read with one column.
  static __device__ __forceinline__ uint32_t column(uint32_t token, uint32_t angle) {
    return angle ^ token / (kTokens < 16 ? 4 : kTokens / 4) * 8;
  }
};

// The tokens of a tile, dealt out to the lanes of a warp in runs.
template <int kTokens>
struct LaneTokens {
  static constexpr int kOwn = ceil_div(kTokens, 32), kLanes = kTokens / kOwn;

  // Lanes without tokens repeat those of the first ones.
  const int first;

  explicit __device__ __forceinline__ LaneTokens(const Place& at) : first(at.lane % kLanes * kOwn) {}

  __device__ __forceinline__ void store(float* by_token, const float (&x)[kOwn]) const {
    if constexpr (kOwn == 2) {
      store_pair(by_token + first, x[0], x[1]);
    } else {
      by_token[first] = x[0];
    }
  }
};

// A tile's Scalars, from one warp.
template <class T, int kTokens>
class ScalarClock {
 public:
  __device__ __forceinline__ ScalarClock(const Inputs& in, const Place& at) : in_(in), at_(at), tokens_(at) {}

  __device__ __forceinline__ void fetch(const Timelines& lines, const Stretch& tile) {
    const int token = tile.token + tokens_.first, count = tile.remaining - tokens_.first;
    adt_.fetch(lines.adt, token, count), dt_.fetch(lines.dt, token, count), trap_.fetch(lines.trap, token, count);
  }

  // Calls a whole tile into L2.
  __device__ __forceinline__ void prefetch(const Timelines& lines, const Stretch& tile) const {
    const int token = tile.token + tokens_.first;
    ptx::prefetch(lines.adt[token]), ptx::prefetch(lines.dt[token]), ptx::prefetch(lines.trap[token]);
  }

  // Of the fetched tile.
  __device__ __forceinline__ void write(Scalars<kTokens>& to) const {
    float dt[kOwn], gamma[kOwn], w[kOwn], cs[kOwn], from_start[kOwn], to_end[kOwn];
#pragma unroll
    for (int i = 0; i <= kOwn; ++i) {
      // The roundings are spelled out so that every instance gets the same bits.
      const float own_dt = dt_.fetched(in_.dt, i), mix = sigmoid(trap_.fetched(in_.trap, i));
      if (i > 0) w[i - 1] = gamma[i - 1] + fmaf(-mix, own_dt, own_dt);
      if (i < kOwn) dt[i] = own_dt, gamma[i] = __fmul_rn(mix, own_dt), cs[i] = log_decay(adt_.fetched(in_.adt, i));
    }
    float sum = kOwn == 2 ? cs[0] + cs[kOwn - 1] : cs[0];
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 4) {
      // Three shuffles at a time, because each is slow to answer.
      const float own = sum;
#pragma unroll
      for (int i = 1; i < 4 && i * distance < kLanes; ++i) sum = ptx::add_lane_below(own, i * distance, sum);
    }
    if constexpr (kOwn == 2) cs[0] = ptx::add_lane_below(sum, 1, cs[0]);
    cs[kOwn - 1] = sum;
    const float decay = __shfl_sync(kAllLanes, sum, kLanes - 1);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) from_start[i] = ptx::exp2(cs[i]), to_end[i] = ptx::exp2(decay - cs[i]) * w[i];
    if (at_.lane < kLanes) {
      tokens_.store(to.dt, dt), tokens_.store(to.gamma, gamma), tokens_.store(to.w, w);
      tokens_.store(to.cs, cs), tokens_.store(to.from_start, from_start), tokens_.store(to.to_end, to_end);
    }
  }

 private:
  static constexpr int kOwn = LaneTokens<kTokens>::kOwn, kLanes = LaneTokens<kTokens>::kLanes;

  const Inputs& in_;
  const Place& at_;
  const LaneTokens<kTokens> tokens_;
  Run<T, kOwn> adt_;
  Run<T, kOwn + 1> dt_, trap_;  // w needs the token after
};

// A block of a tile's Turns, from a warpgroup. A thread has one angle at a quarter of the tokens. With kHasRates, the
// angles are rates already: float32, with a whole block to each token.
template <class T, int kTokens, bool kHasRates>
class PhaseClock {
 public:
  static_assert(kBlockAngles == kGroupThreads / 4, "four lanes for each angle of a block");

  // dt. Each warp has a row of its own.
  using Steps = float[kGroupWarps][kTokens];

  __device__ __forceinline__ PhaseClock(const Shape& shape, const Inputs& in, const Options& options, Steps& steps,
                                        const Place& at)
      : shape_(shape), in_(in), options_(options), steps_(steps[at.warp]), at_(at), tokens_(at) {}

  static __device__ __forceinline__ int angle(int block, const Place& at) {
    return kBlockAngles * block + at.thread / 4;
  }

  // That of its Timelines. It exists, for the sake of the prefetches.
  __device__ __forceinline__ int loaded_angle() const {
    return kHasRates ? angle(0, at_) : min(angle(0, at_), shape_.angles - 1);
  }

  __device__ __forceinline__ void fetch(const Timelines& lines, const Stretch& tile, int block) {
    dt_.fetch(lines.dt, tile.token + tokens_.first, tile.remaining - tokens_.first);
    fetch_angles(lines, tile, block);
  }

  __device__ __forceinline__ void fetch_angles(const Timelines& lines, const Stretch& tile, int block) {
    const int token = tile.token + first_, count = tile.remaining - first_;
    if constexpr (kHasRates) {
      angles_.template fetch_floats<kBlockAngles>(lines.angle, token, count);
    } else {
      Timeline line = lines.angle;
      if (block > 0) line.first += kBlockAngles * in_.angles.stride[3] << line.shift;
      angles_.fetch(line, token, angle(block, at_) < shape_.angles ? count : 0);
    }
  }

  // Calls into L2 the first block of a whole tile. The warp's eight angles are near each other.
  __device__ __forceinline__ void prefetch(const Timelines& lines, const Stretch& tile) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) ptx::prefetch(lines.angle[tile.token + first_ + i + at_.g % kOwn]);
  }

  // Sums the fetched block. Takes the phase at the tile's start and returns the phase at its end.
  __device__ __forceinline__ float sum(float start) {
    float dt[LaneTokens<kTokens>::kOwn];
#pragma unroll
    for (int i = 0; i < tokens_.kOwn; ++i) dt[i] = dt_.fetched(in_.dt, i);
    if (at_.lane < tokens_.kLanes) tokens_.store(steps_, dt);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) phases_[i] = kHasRates ? angles_.fetched_float(i) : angles_.fetched(in_.angles, i);
    if (!kHasRates && options_.squash_angles) [[likely]] {
#pragma unroll
      for (float& rate : phases_) rate = squashed_rate(rate);
    } else if (!kHasRates) {
#pragma unroll
      for (float& rate : phases_) rate = plain_rate(rate);
    }
    __syncwarp();
    const OwnSteps steps = reinterpret_cast<const OwnSteps*>(steps_)[at_.c];
    float own = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) phases_[i] = own = fmaf(phases_[i], steps.of[i], own);
    const float near = __shfl_xor_sync(kAllLanes, own, 1), far = __shfl_xor_sync(kAllLanes, own + near, 2);
    earlier_ = wrap(start + (at_.c & 2 ? far : 0) + (at_.c & 1 ? near : 0)) * kTwoPi;
    return wrap(start + (own + near + far));
  }

  // Of the last sum.
  __device__ __forceinline__ void write(Turns<kTokens>& turns) const {
    uint32_t* first = &turns.pairs[0][0] + first_turn_;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float radians = fmaf(phases_[i], kTwoPi, earlier_);
      first[i * kBlockAngles] = pack<f16>(__cosf(radians), __sinf(radians));
    }
  }

 private:
  static constexpr int kOwn = kTokens / 4;

  struct alignas(kOwn < 4 ? 8 : 16) OwnSteps {
    float of[kOwn];
  };

  const Shape& shape_;
  const Inputs& in_;
  const Options& options_;
  float* const steps_;
  const Place& at_;
  const LaneTokens<kTokens> tokens_;
  const int first_ = kOwn * at_.c;
  const uint32_t first_turn_ = kept(first_ * kBlockAngles + Turns<kTokens>::column(first_, angle(0, at_)));
  Run<T, LaneTokens<kTokens>::kOwn> dt_;
  Run<T, kOwn> angles_;
  float phases_[kOwn];  // in turns, from the thread's first token
  float earlier_;       // in radians, up to it
};

}  // namespace mamba3::hopper
