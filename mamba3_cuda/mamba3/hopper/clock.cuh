// Everything about a tile that depends on time alone: decays, trapezoid weights and phases.
//
//   gamma_t = sigmoid(trap_t) dt_t
//   w_t     = gamma_t + (1 - sigmoid(trap_t+1)) dt_t+1
//   cs_t    = sum of the tile's log decays up to t
//
// One warpgroup computes it. Each warp takes a quarter of the tokens; a lane stands for one of them in the scalars, and
// for one of a block of 32 angles in the phases.
#pragma once

#include "mamba3/algebra.cuh"
#include "mamba3/api.h"
#include "mamba3/hopper/tile.cuh"
#include "mamba3/scan/scalars.cuh"

namespace mamba3::hopper {

// (cos, sin) as float16, whose 11 bits are as many as any operand has.
template <int kTokens>
struct alignas(16) Turns {
  uint32_t pairs[kTokens][kBlockAngles];
};

// What the warps tell each other.
struct alignas(16) ClockTotals {
  float phase[2][4][kBlockAngles];
  float decay[2][4];
  float dt[4][32];  // only a warp's own lanes
};

// The tokens that one head sees from a tile's first to the end of the sequence.
struct Stretch {
  int row, head, token, remaining;
};

// A place in a side input, which moves by the same distance at every step.
class Walker {
 public:
  template <int kDims>
  __device__ __forceinline__ Walker(const View<kDims>& view, int64_t offset, int64_t step)
      : shift_(view.element == Element::kFloat32 ? 2 : 1),
        place_(static_cast<const char*>(view.data) + (offset << shift_)),
        step_(step << shift_) {}

  __device__ __forceinline__ void advance() { place_ += step_; }
  __device__ __forceinline__ void move_by(int64_t elements) { place_ += elements << shift_; }
  __device__ __forceinline__ bool wide() const { return shift_ == 2; }
  __device__ __forceinline__ const char* place(int steps_back) const { return place_ - steps_back * step_; }

  // Only one of the loads happens. Given one register, the second would still wait for the first.
  __device__ __forceinline__ void fetch(bool wanted) {
    wide_bits_ = ptx::load_global_if<uint32_t>(wanted && wide(), place_);
    narrow_bits_ = ptx::load_global_if<uint16_t>(wanted && !wide(), place_);
  }

  template <class T>
  __device__ __forceinline__ float fetched() const {
    return __uint_as_float(wide_bits_ + __float_as_uint(unpack<T>(narrow_bits_).x));
  }

 private:
  int shift_;
  const char* place_;
  int64_t step_;
  uint32_t wide_bits_, narrow_bits_;
};

// With kHasRates, the angles are rates already: float32, with a whole block to each token.
template <class T, int kTokens, bool kHasRates = false>
class Clock {
 public:
  static constexpr int kOwn = kTokens / kGroupWarps;
  static_assert(kOwn * kGroupWarps == kTokens && kOwn < 32, "a lane for each token, and one for the token after them");
  static_assert(kBlockAngles == 32, "a lane for each angle of a block");

  struct Rates {
    float of[kOwn];
  };

  // Each `advance` moves on from `first` by `heads` and `tokens`.
  __device__ __forceinline__ Clock(const Shape& shape, const Inputs& in, const Options& options, const Stretch& first,
                                   int heads, int tokens, ClockTotals& totals, int barrier, const Place& at)
      : shape_(shape),
        in_(in),
        options_(options),
        totals_(totals),
        barrier_(barrier),
        at_(at),
        own_token_(kOwn * at.warp + at.lane),
        adt_(walker(in.adt, first, heads, tokens)),
        dt_(walker(in.dt, first, heads, tokens)),
        trap_(walker(in.trap, first, heads, tokens)),
        angles_(in.angles, in.angles.offset(first.row, first.token + kOwn * at.warp, first.head, at.lane),
                in.angles.offset(0, tokens, heads)) {
#pragma unroll
    for (int warp = 0; warp < 3; ++warp) is_earlier_[warp] = __uint_as_float(kept(__float_as_uint(warp < at.warp)));
    const int angle = at.lane / kOwn * kOwn * shape.angles / 32;
    angles_spread_ = in.angles.offset(0, at.lane % kOwn, 0, angle - int(at.lane)) * (angles_.wide() ? 4 : 2);
  }

  __device__ __forceinline__ void advance() { adt_.advance(), dt_.advance(), trap_.advance(), angles_.advance(); }

  __device__ __forceinline__ void move_by(int rows, int tokens) {
    const auto move = [&](Walker& walker, const View<3>& view) { walker.move_by(view.offset(rows, 0, tokens)); };
    move(adt_, in_.adt), move(dt_, in_.dt), move(trap_, in_.trap);
    angles_.move_by(in_.angles.offset(rows, tokens));
  }

  // The fetches only start the loads, which the next `begin_tile` or `rates` will use. Past the end of the
  // sequence all inputs are zero, so that those tokens neither decay, turn nor add.
  __device__ __forceinline__ void fetch_steps(int remaining) {
    const bool wanted = at_.lane <= kOwn && own_token_ < remaining;
    adt_.fetch(wanted), dt_.fetch(wanted), trap_.fetch(wanted);
  }

  // A fetch comes too late to cover a trip to a busy DRAM. `remaining` is that of the step that is `ahead`.
  __device__ __forceinline__ void prefetch(int ahead, int remaining) const {
    const bool wanted = kOwn * at_.warp + at_.lane % kOwn < remaining;
    if (wanted && at_.lane < kOwn) {
      ptx::prefetch(adt_.place(-ahead)), ptx::prefetch(dt_.place(-ahead)), ptx::prefetch(trap_.place(-ahead));
    }
    if (wanted && shape_.angles > 0) ptx::prefetch(angles_.place(-ahead) + angles_spread_);
  }

  __device__ __forceinline__ void fetch_angles(int remaining, int block, int steps_back = 0) {
    const int count = kBlockAngles * block + at_.lane < shape_.angles ? remaining - kOwn * at_.warp : 0;
    const auto fetch_as = [&]<class Bits>(Bits, bool whole) {
      const char* first = angles_.place(steps_back) + kBlockAngles * block * in_.angles.stride[3] * sizeof(Bits);
      const uint32_t pitch = kHasRates ? kBlockAngles : in_.angles.stride[1];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const char* from = kHasRates ? first + i * pitch * sizeof(Bits) : ptx::displace(first, pitch, i * sizeof(Bits));
        raw_angles_[i] = kHasRates && whole ? *reinterpret_cast<const Bits*>(from)
                                            : ptx::load_global_if<Bits>((whole ? 0 : i) < count, from);
      }
    };
    if (remaining < kTokens) [[unlikely]] {
      kHasRates || angles_.wide() ? fetch_as(uint32_t{}, false) : fetch_as(uint16_t{}, false);
    } else {
      kHasRates || angles_.wide() ? fetch_as(uint32_t{}, true) : fetch_as(uint16_t{}, true);
    }
  }

  __device__ __forceinline__ void begin_tile() {
    const float dt = dt_.fetched<T>();
    totals_.dt[at_.warp][at_.lane] = dt;
    gamma_ = sigmoid(trap_.fetched<T>()) * dt;
    w_ = gamma_ + __shfl_down_sync(kAllLanes, dt - gamma_, 1);
    cs_ = log_decay(adt_.fetched<T>());
#pragma unroll
    for (int distance = 1; distance < kOwn; distance *= 4) {
      // Three shuffles at a time, because each is slow to answer.
      const float own = cs_;
#pragma unroll
      for (int i = 1; i < 4 && i * distance < kOwn; ++i) cs_ = ptx::add_lane_below(own, i * distance, cs_);
    }
    __syncwarp();
  }

  // Of the fetched block of angles, in turns per unit of dt.
  __device__ __forceinline__ Rates rates() const {
    Rates rates;
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      rates.of[i] = kHasRates ? __uint_as_float(raw_angles_[i]) : decode<T>(in_.angles, raw_angles_[i]);
    if (kHasRates) return rates;
    if (options_.squash_angles) [[likely]] {
#pragma unroll
      for (float& rate : rates.of) rate = squashed_rate(rate);
    } else {
#pragma unroll
      for (float& rate : rates.of) rate = plain_rate(rate);
    }
    return rates;
  }

  // Sums a block of phases over this warp's tokens.
  __device__ __forceinline__ void sum_phases(const Rates& rates) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) phases_[i] = sum = fmaf(rates.of[i], totals_.dt[at_.warp][i], sum);
  }

  // Joins the warps' sums. Takes the phase at the tile's start and returns the phase at its end.
  __device__ __forceinline__ float exchange(float start) {
    side_ ^= 1;
    totals_.phase[side_][at_.warp][at_.lane] = phases_[kOwn - 1];
    if (at_.lane == kOwn - 1) totals_.decay[side_][at_.warp] = cs_;
    ptx::sync_threads(barrier_, kGroupThreads);
    earlier_phase_ = start, earlier_decay_ = tile_decay_ = 0;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const float phase = totals_.phase[side_][warp][at_.lane], decay = totals_.decay[side_][warp];
      start += phase, tile_decay_ += decay;
      if (warp < 3) earlier_phase_ += is_earlier_[warp] * phase, earlier_decay_ += is_earlier_[warp] * decay;
    }
    return wrap(start);
  }

  // This lane's angle goes to `column` for even tokens, and to `odd_column` for odd ones.
  __device__ __forceinline__ void write(Turns<kTokens>& turns, uint32_t column, uint32_t odd_column) const {
    const float earlier = wrap(earlier_phase_) * kTwoPi;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float angle = fmaf(phases_[i], kTwoPi, earlier);
      turns.pairs[kOwn * at_.warp + i][i % 2 ? odd_column : column] = pack<f16>(__cosf(angle), __sinf(angle));
    }
  }

  __device__ __forceinline__ void write(Scalars<kTokens>& scalars) const {
    if (at_.lane >= kOwn) return;
    const int token = own_token_;
    const float cs = earlier_decay_ + cs_;
    scalars.dt[token] = totals_.dt[at_.warp][at_.lane];
    scalars.cs[token] = cs;
    scalars.w[token] = w_;
    scalars.gamma[token] = gamma_;
    scalars.from_start[token] = ptx::exp2(cs);
    scalars.to_end[token] = ptx::exp2(tile_decay_ - cs) * w_;
  }

  __device__ __forceinline__ float tile_decay() const { return tile_decay_; }

 private:
  __device__ __forceinline__ Walker walker(const View<3>& view, const Stretch& first, int heads, int tokens) const {
    return {view, view.offset(first.row, first.head, first.token + own_token_), view.offset(0, heads, tokens)};
  }

  const Shape& shape_;
  const Inputs& in_;
  const Options& options_;
  ClockTotals& totals_;
  const int barrier_;
  const Place at_;
  const int own_token_;
  Walker adt_, dt_, trap_, angles_;
  float is_earlier_[3];    // 1 for the warps before this one
  int64_t angles_spread_;  // bytes from this lane's angle to its share of all the warp's tokens
  int side_ = 0;
  uint32_t raw_angles_[kOwn];
  float gamma_, w_, cs_, phases_[kOwn] = {};  // the sums start at this warp's first token
  float earlier_phase_, earlier_decay_, tile_decay_;
};

}  // namespace mamba3::hopper
