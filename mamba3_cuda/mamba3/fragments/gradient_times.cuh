// The gradients along time: of the decays, the trapezoid's weights and the phases. docs/mathematics.md derives them.
// Each is a sum over N and P, to which a block adds the part of its panels and its slice.
#pragma once

#include "mamba3/fragments/gradient_work.cuh"

namespace mamba3::fragments {

// The gradient of w comes from dividing that of K by w. So that w = 0 keeps its gradient, and the scores hold a small
// w, this takes a power of two out of w and gamma, and returns it. K takes it back in dQ, which is exact, and dK
// afterwards.
template <class T>
__device__ __forceinline__ float take_unit(Moment& moment) {
  constexpr float kLeastSize = std::is_same_v<T, f16> ? 0x1p-6f : 0x1p-40f;  // of the larger of the two, afterwards
  constexpr float kLeastShare = 0x1p-12f;  // of w in that: steps of opposite signs can cancel in it
  const float size = fmaxf(fabsf(moment.w), fabsf(moment.gamma));
  const float unit = fminf(__uint_as_float(__float_as_uint(size) & 0x7f800000) / kLeastSize, 1.f);
  if (unit > 0) {
    const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(unit));
    moment.w *= inverse, moment.gamma *= inverse;
  }
  const float least = unit > 0 ? kLeastShare * fabsf(moment.gamma) : kLeastSize;
  if (fabsf(moment.w) < least) moment.w = least;
  return unit;
}

// The last warps make a head's scalars, a lane to a token, while the first ones have the StepGradients.
template <class T, int R>
struct HeadClock : Clock<T, Columns<R>::kTokens> {
  static constexpr int kTokens = Columns<R>::kTokens;
  using Base = Clock<T, kTokens>;

  static __device__ __forceinline__ bool is_kept_at(const Place& at) {
    return Base::team(at) == clock_teams(kTokens) - 1;
  }

  static __device__ __forceinline__ void write(Moment moment, int remaining, HeadScalars<R>& to, const Place& at) {
    const int token = Base::token(at);
    const float unit = take_unit<T>(moment);
    const uint32_t traits = (unit != 1) * to.kHasUnit | (2 * fabsf(moment.w) < fabsf(moment.gamma)) * to.kCancels;
    to.warp_traits[token / 32] = __reduce_or_sync(kAllLanes, token < min(remaining, kTokens) ? traits : 0);
    if (token < kTokens) to.unit[token] = unit;
    Base::write(moment, to.scalars, at);
  }
};

// scores = (dY V') * M, from the warp's rows of dY V'. `own_products` is Q . K within each token, by the key's rank and
// the query's row. Unless `takes_own_scores`, the panels leave a token's own scores out of K . dK themselves.
template <class T, int R, class ScoreTile>
__device__ __forceinline__ void write_scores(ScoreTile& scores, const Accumulator& products,
                                             const float (&own_products)[R][kRows], bool takes_own_scores,
                                             HeadScalars<R>& head, const Place& at) {
  using C = Columns<R>;
  const int first_row = 16 * at.warp + at.g;
  float own[2] = {}, own_scores[2] = {};
  const auto add_to_own = [&](bool is_own, int i, float product, float score) {
    const int h = C::half(i);
    const float qk = own_products[C::rank(i)][first_row + 8 * h];
    if (is_own) own[h] = fmaf(product, qk, own[h]), own_scores[h] = fmaf(score, qk, own_scores[h]);
  };
  Mask<R, RowsAre::kQueries>::template store<T>(scores, products, head.scalars, at, add_to_own);
  if (at.c != at.g / 2) return;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    head.own[first_row + 8 * h] = own[h];
    head.own_scores[first_row + 8 * h] = takes_own_scores ? own_scores[h] : 0;
  }
}

//   dadt_t = entering - sum over earlier tokens of (Q . dQ - K . dK)
//   dw_t   = (K . dK - gamma own)_t / w_t                  dgamma_t = dw_t + own_t,  drest_t+1 = dw_t
//
// gamma own is taken as the scores rounded it, so that it cancels its part of K . dK in float32. The first warps do
// this, a lane to a token.
template <int R, int kPanels>
__device__ __forceinline__ void write_step_gradients(const BackwardContext& p, const GradientWork& work, int step,
                                                     const HeadScalars<R>& head, const WarpSums<R> (&sums)[kPanels],
                                                     const Place& at) {
  constexpr int kTokens = Columns<R>::kTokens;
  if (32 * at.warp >= kTokens) return;
  const auto of_warps = [](auto part) { return (part(0) + part(1)) + (part(2) + part(3)); };
  const auto of_panels = [&](auto part) {
    const auto of_panel = [&](int panel) { return of_warps([&](int warp) { return part(sums[panel], warp); }); };
    return kPanels == 1 ? of_panel(0) : of_panel(0) + of_panel(kPanels - 1);
  };
  const auto dots = [&](Side side, int token) {
    return of_panels([&](const WarpSums<R>& of, int warp) { return of.dots[side][warp][token]; });
  };
  const auto ending_at = [&](int token) {
    return fmaf(-head.unit[token], dots(kKeySide, token), dots(kQuerySide, token));
  };
  const int token = at.thread % kTokens;
  const float key_dot = dots(kKeySide, token);
  float ended = __shfl_up_sync(kAllLanes, prefix_sum(ending_at(token)), 1);
  if (at.lane == 0) ended = 0;
  if (kTokens > 32 && at.warp == 1) ended += warp_sum(ending_at(at.lane));
  if (static_cast<int>(at.thread) >= min(kTokens, work.remaining)) return;

  float own = 0, own_scores = 0;
  if (work.has_own_products) {
#pragma unroll
    for (int row = 0; row < kRows; row += kTokens)
      own += head.own[row + token], own_scores += head.own_scores[row + token];
  }
  const float dw = __fdividef(key_dot - own_scores, head.scalars.w[token]);
  const float dadt = of_panels([](const WarpSums<R>& of, int warp) { return of.entering[warp]; }) - ended;
  const float dstep = work.is_turned ? of_warps([&](int warp) { return sums[0].dsteps[warp][token]; }) : 0;
  const bool has_next = token + 1 < work.remaining, starts_sequence = token == 0 && work.starts_sequence;
  float* to = work.token_sums[step] + token * kTokenGradients;
  to[kOfAdt] = dadt, to[kOfGamma] = dw + own, to[kOfPhaseStep] = dstep;
  if (has_next) to[kTokenGradients + kOfRest] = dw;
  if (starts_sequence) {
    to[kOfRest] = p.buffers.first_rest && work.layer == 0 ? p.buffers.first_rest[work.state(p.shape, step)] : 0;
  }
}

// A number for each of a thread's tokens, kept in shared memory for want of registers.
template <int R>
class OwnRows {
 public:
  static constexpr int kOwn = Columns<R>::kOwn;

  __device__ __forceinline__ void put(const float (&x)[kOwn], const Place& at) {
#pragma unroll
    for (int i = 0; i < kOwn; i += kWidth) vectors_[i / kWidth][at.thread] = reinterpret_cast<const Vector&>(x[i]);
  }

  __device__ __forceinline__ void get(float (&x)[kOwn], const Place& at) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += kWidth) reinterpret_cast<Vector&>(x[i]) = vectors_[i / kWidth][at.thread];
  }

 private:
  static constexpr int kWidth = kOwn < 4 ? kOwn : 4;
  struct alignas(4 * kWidth) Vector {
    float x[kWidth];
  };

  Vector vectors_[kOwn / kWidth][kThreads];
};

// Shared angles keep their rates through a tile's heads, and the sum of their gradients.
template <int R>
struct TileRates {
  OwnRows<R> rates, drates;
};

// A thread has one angle of the work's first panel.
template <class T, int R>
class PhaseGradients {
 public:
  using C = Columns<R>;

  __device__ __forceinline__ PhaseGradients(const BackwardContext& p, TileRates<R>& kept, const Place& at)
      : p_(p), kept_(kept), at_(at) {}

  // `start` is the phase that the replay recorded.
  __device__ __forceinline__ Phases<R> make_phases(const Head<R>& head, float start) const {
    alignas(16) float rates[C::kOwn];
    if (head.step == 0 || has_own_angles()) [[unlikely]] {
      read_rates<T>(rates, p_.shape, p_.in, p_.options, head.work.at_step(head.step), angle(head), at_.c);
      alignas(16) const float zeros[C::kOwn] = {};
      kept_.rates.put(rates, at_), kept_.drates.put(zeros, at_);
    }
    kept_.rates.get(rates, at_);
    Phases<R> phases;
    phases.advance(start, rates, head.times.scalars.dt, at_);
    return phases;
  }

  //   dturn_t = turning - sum over earlier tokens of (cross(Q, dQ) + cross(K, dK))
  //
  // `turning` is the thread's part of cross(Q, from_start dY S) - decay cross(S, dS).
  __device__ __forceinline__ void add(const Head<R>& head, float turning, const float (&crosses)[C::kOwn]) const {
    const GradientWork& work = head.work;
    turning = row_sum(turning);
    if (p_.buffers.angle_offsets && work.slice == 0) [[unlikely]] {
      turning +=
          p_.buffers.angle_offsets[work.state(p_.shape, head.step) * angle_pitch(p_.shape.d_state) + angle(head)];
    }
    float dturns[C::kOwn];
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) dturns[i] = -crosses[i];
    sum_along_tokens<false>(dturns, turning, at_);

    alignas(16) float rates[C::kOwn], drates[C::kOwn];
    kept_.rates.get(rates, at_), kept_.drates.get(drates, at_);
    const TokenFactors<R> dt(head.times.scalars.dt, at_);
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) drates[i] = fmaf(dturns[i], dt.own[i], drates[i]), dturns[i] *= rates[i];
    kept_.drates.put(drates, at_);
    write_column_sums(head.sums.dsteps[at_.warp], dturns, at_);
    if (has_own_angles()) [[unlikely]] {
      write_sums(work, head.step);
    }
  }

  // After the tile's last head.
  __device__ __forceinline__ void close(const GradientWork& work) const {
    if (!has_own_angles()) write_sums(work, 0);
  }

 private:
  __device__ __forceinline__ int angle(const Head<R>& head) const { return angle_of(head.work.panel, at_.thread); }
  __device__ __forceinline__ bool has_own_angles() const { return p_.in.angles.stride[2] != 0 || p_.angles_per_head; }

  __device__ __forceinline__ void write_sums(const GradientWork& work, int step) const {
    if (!p_.buffers.angle_sums) return;
    alignas(16) float drates[C::kOwn];
    kept_.drates.get(drates, at_);
    const int first_token = 2 * ptx::opaque(at_.c), remaining = work.remaining - first_token;
    float* to = work.angle_sums[step] + first_token * kBlockAngles + at_.thread / 4;
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) {
      ptx::store_global_if(token_of(i, 0) < remaining, to + token_of(i, 0) * kBlockAngles, drates[i]);
    }
  }

  const BackwardContext& p_;
  TileRates<R>& kept_;
  const Place& at_;
};

}  // namespace mamba3::fragments
