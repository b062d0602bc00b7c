// The gradients along time: of the decays, the trapezoid's weights and the phases. docs/mathematics.md derives them.
// Each is a sum over N and P, to which a block adds the part of its panels and its slice.
#pragma once

#include "mamba3/fragments/gradient_work.cuh"

namespace mamba3::fragments {

// The gradient of w comes from dividing that of K by w. So that w = 0 keeps its gradient, and the scores hold a small
// w, this takes a power of two out of w and gamma: the unit. K takes it back in dQ, which is exact, and dK afterwards.
// Whole warps call it, a lane to a token.
template <class T, int R>
__device__ __forceinline__ void take_unit(float& w, float& gamma, int token, int remaining, HeadScalars<R>& head) {
  constexpr int kTokens = Columns<R>::kTokens;
  constexpr float kLeastSize = std::is_same_v<T, f16> ? 0x1p-6f : 0x1p-40f;  // of the larger of the two, afterwards
  constexpr float kLeastShare = 0x1p-12f;  // of w in that: steps of opposite signs can cancel in it
  const float size = fmaxf(fabsf(w), fabsf(gamma));
  const float unit = fminf(__uint_as_float(__float_as_uint(size) & 0x7f800000) / kLeastSize, 1.f);
  if (unit > 0) {
    const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(unit));
    w *= inverse, gamma *= inverse;
  }
  const float least = unit > 0 ? kLeastShare * fabsf(gamma) : kLeastSize;
  if (fabsf(w) < least) w = least;

  const uint32_t traits = (unit != 1) * head.kHasUnit | (2 * fabsf(w) < fabsf(gamma)) * head.kCancels;
  head.warp_traits[token / 32] = __reduce_or_sync(kAllLanes, token < min(remaining, kTokens) ? traits : 0);
  if (token < kTokens) head.unit[token] = unit;
}

//   dadt_t = entering - sum over earlier tokens of (Q . dQ - K . dK)
//   dw_t   = (K . dK - gamma own)_t / w_t                  dgamma_t = dw_t + own_t,  drest_t+1 = dw_t
//
// The first two warps do this, a lane to a token. If one has lanes enough, the second takes dw.
template <int R, int kPanels>
__device__ __forceinline__ void write_step_gradients(const BackwardContext& p, const Head<R>& head,
                                                     const PanelSums<R> (&sums)[kPanels], const PhaseSums<R>& dsteps,
                                                     const Place& at) {
  constexpr int kTokens = Columns<R>::kTokens;
  constexpr bool kSharesTokens = kTokens > 32;
  if (at.warp >= 2) return;
  const GradientWork& work = head.work;
  const HeadScalars<R>& times = head.times;
  const auto of_warps = [](const float (&parts)[kWarps][kTokens], int token) {
    return (parts[0][token] + parts[1][token]) + (parts[2][token] + parts[3][token]);
  };
  const auto of_panels = [&](auto part) {
    return kPanels == 1 ? part(sums[0]) : part(sums[0]) + part(sums[kPanels - 1]);
  };
  const auto dot = [&](Side side, int token) {
    return of_panels([&](const PanelSums<R>& of) { return of_warps(of.dots[side], token); });
  };
  const int token = at.thread % kTokens;
  const bool exists = static_cast<int>(kSharesTokens ? at.thread : at.lane) < min(kTokens, work.remaining);
  float* to = work.token_sums[head.step] + token * kTokenGradients;

  float key_dot;
  if (kSharesTokens || at.warp == 0) {
    float entering = of_panels([&](const PanelSums<R>& of) { return of.entering[at.lane]; }), ending = 0;
    // The second warp first takes off all that ends among the tokens of the first.
#pragma unroll 1
    for (int warp = 0, one = at.lane % kTokens;; ++warp, one += 32) {
      entering -= ending;
      key_dot = dot(kKeySide, one);
      ending = fmaf(-times.unit[one], key_dot, dot(kQuerySide, one));
      if (!kSharesTokens || warp == at.warp) break;
    }
    const float ended = __shfl_up_sync(kAllLanes, prefix_sum(ending), 1);
    ptx::store_global_if(exists, to + kOfAdt, warp_sum(entering) - (at.lane == 0 ? 0 : ended));
    if (!kSharesTokens) return;
  } else {
    key_dot = dot(kKeySide, token);
  }
  if (!exists) return;

  float own = 0, own_scores = 0;
  if (work.has_own_products) {
#pragma unroll
    for (int row = 0; row < kRows; row += kTokens)
      own += times.own[row + token], own_scores += times.own_scores[row + token];
  }
  const float dw = __fdividef(key_dot - own_scores, times.scalars.w[token]);
  const float dstep = work.is_turned ? of_warps(dsteps, token) : 0;
  const bool has_next = token + 1 < work.remaining, starts_sequence = token == 0 && work.starts_sequence;
  to[kOfGamma] = dw + own, to[kOfPhaseStep] = dstep;
  if (has_next) to[kTokenGradients + kOfRest] = dw;
  if (starts_sequence) [[unlikely]] {
    to[kOfRest] = p.buffers.first_rest && work.layer == 0 ? p.buffers.first_rest[work.state(p.shape, head.step)] : 0;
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

  __device__ __forceinline__ void clear(const Place& at) {
#pragma unroll
    for (auto& vectors : vectors_) vectors[at.thread] = {};
  }

 private:
  static constexpr int kWidth = kOwn < 4 ? kOwn : 4;
  struct alignas(4 * kWidth) Vector {
    float x[kWidth];
  };

  Vector vectors_[kOwn / kWidth][kThreads];
};

// A thread has one angle of the work's first panel. Shared angles keep their rates through a tile's heads, and the sum
// of their gradients.
template <class T, int R>
class PhaseGradients {
 public:
  using C = Columns<R>;

  __device__ __forceinline__ PhaseGradients(const BackwardContext& p, const Place& at) : p_(p), at_(at) {}

  __device__ __forceinline__ bool has_own_angles() const { return p_.in.angles.stride[2] != 0 || p_.angles_per_head; }

  // `start` is the phase that the replay recorded.
  __device__ __forceinline__ Phases<R> make_phases(const Head<R>& head, float start, OwnRows<R>& kept_rates) const {
    alignas(16) float rates[C::kOwn];
    if (head.step == 0 || has_own_angles()) [[unlikely]] {
      read_rates<T>(rates, p_.shape, p_.in, p_.options, head.work.at_step(head.step), angle(head), at_.c);
      kept_rates.put(rates, at_);
    }
    kept_rates.get(rates, at_);
    Phases<R> phases;
    phases.advance(start, rates, head.times.scalars.dt, at_);
    return phases;
  }

  //   dturn_t = turning - sum over earlier tokens of (cross(Q, dQ) + cross(K, dK))
  //
  // `turning` is the thread's part of cross(Q, from_start dY S) - decay cross(S, dS).
  __device__ __forceinline__ void add(const Head<R>& head, float turning, const float (&crosses)[C::kOwn],
                                      const OwnRows<R>& kept_rates, OwnRows<R>& kept_drates,
                                      PhaseSums<R>& dsteps) const {
    const GradientWork& work = head.work;
    if (p_.buffers.angle_offsets && work.slice == 0) [[unlikely]] {
      const int64_t first = work.state(p_.shape, head.step) * angle_pitch(p_.shape.d_state);
      if (at_.c == 0) turning += p_.buffers.angle_offsets[first + angle(head)];
    }
    float dturns[C::kOwn];
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) dturns[i] = -crosses[i];
    sum_along_tokens<false>(dturns, row_sum(turning), at_);

    alignas(16) float rates[C::kOwn], drates[C::kOwn];
    kept_rates.get(rates, at_), kept_drates.get(drates, at_);
    const TokenFactors<R> dt(head.times.scalars.dt, at_);
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) drates[i] = fmaf(dturns[i], dt.own[i], drates[i]), dturns[i] *= rates[i];
    kept_drates.put(drates, at_);
    write_column_sums(dsteps[at_.warp], dturns, at_);
    if (head.step + 1 == work.heads || has_own_angles()) [[unlikely]] {
      flush(head, kept_drates);
    }
  }

 private:
  __device__ __forceinline__ int angle(const Head<R>& head) const { return angle_of(head.work.panel, at_.thread); }

  __device__ __forceinline__ void flush(const Head<R>& head, OwnRows<R>& kept_drates) const {
    alignas(16) float drates[C::kOwn];
    kept_drates.get(drates, at_), kept_drates.clear(at_);
    const int remaining = p_.buffers.angle_sums ? head.work.remaining - 2 * at_.c : 0;
    float* to = head.work.angle_sums[head.step] + 2 * at_.c * kBlockAngles + at_.thread / 4;
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) {
      ptx::store_global_if(token_of(i, 0) < remaining, to + token_of(i, 0) * kBlockAngles, drates[i]);
    }
  }

  const BackwardContext& p_;
  const Place& at_;
};

}  // namespace mamba3::fragments
