// The gradients along time: of the decays, the trapezoid's weights and the phases. docs/mathematics.md derives them.
// Each is a sum over N and P, to which a block adds the part of its panel and its slice.
#pragma once

#include "mamba3/fragments/gradient_layout.cuh"

namespace mamba3::fragments {

// The gradient of w comes from dividing that of K by w. So that w = 0 keeps its gradient, and float16 scores hold a
// small w, this takes a power of two out of w and gamma, and returns it. K takes it back in dQ, which is exact, and dK
// afterwards.
__device__ __forceinline__ float take_unit(Moment& moment) {
  constexpr float kLeastSize = 0x1p-6f;    // of the larger of the two, afterwards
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

// The first warps have these, a lane to a token, while the last ones keep the clock.
template <int R>
struct StepGradients {
  static constexpr int kTokens = Columns<R>::kTokens;

  //   dadt_t = entering - sum over earlier tokens of (Q . dQ - K . dK)
  //   dw_t   = (K . dK - gamma own)_t / w_t                  dgamma_t = dw_t + own_t,  drest_t+1 = dw_t
  //
  // gamma own is taken as the scores rounded it, so that it cancels its part of K . dK in float32.
  static __device__ __forceinline__ void write(const GradientParams& p, const GradientMemory<R>& shared, int step,
                                               const Place& at) {
    if (32 * at.warp >= kTokens) return;
    const GradientWork<R>& work = shared.work;
    const HeadScalars<R>& head = shared.heads[step % 2];
    const auto of_all_warps = [](const float (&parts)[kWarps][kTokens], int token) {
      return (parts[0][token] + parts[1][token]) + (parts[2][token] + parts[3][token]);
    };
    const auto ending_at = [&](int token) {
      return fmaf(-head.unit[token], of_all_warps(shared.dots[kKeySide], token),
                  of_all_warps(shared.dots[kQuerySide], token));
    };
    const int token = at.thread, own = token % kTokens;
    float ended = __shfl_up_sync(kAllLanes, prefix_sum(ending_at(own)), 1);
    if (at.lane == 0) ended = 0;
    if (kTokens > 32 && at.warp == 1) ended += warp_sum(ending_at(at.lane));
    if (token >= min(kTokens, work.remaining)) return;

    float own_sum = 0, own_scores = 0;
    if (work.has_own_products(p)) {
#pragma unroll
      for (int row = 0; row < kRows; row += kTokens) {
        own_sum += head.own[row + token], own_scores += head.own_scores[row + token];
      }
    }
    const float dw = __fdividef(of_all_warps(shared.dots[kKeySide], token) - own_scores, head.scalars.w[token]);
    float* to = work.token_sums[step] + token * kTokenGradients;
    to[kOfAdt] = (shared.entering[0] + shared.entering[1]) + (shared.entering[2] + shared.entering[3]) - ended;
    to[kOfGamma] = dw + own_sum;
    to[kOfPhaseStep] = work.is_turned(p) ? of_all_warps(shared.dsteps, token) : 0;
    if (token + 1 < work.remaining) to[kTokenGradients + kOfRest] = dw;
    if (token == 0 && work.starts_sequence) {
      to[kOfRest] = p.buffers.first_rest && work.layer == 0 ? p.buffers.first_rest[work.state(p.shape, step)] : 0;
    }
  }
};

// A thread has one angle. Shared angles keep their rates, and the sum of their gradients over the heads, in shared
// memory.
template <class T, int R>
class PhaseGradients {
 public:
  using C = Columns<R>;

  __device__ __forceinline__ PhaseGradients(const GradientParams& p, GradientMemory<R>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  // `start` is the phase that the replay recorded.
  __device__ __forceinline__ Phases<R> make_phases(int step, float start) const {
    float rates[C::kOwn];
    if (step == 0 || has_own_angles()) [[unlikely]] {
      read_rates<T>(rates, p_.shape, p_.in, p_.options, work_.at_step(step), angle(), at_.c);
      const float zeros[C::kOwn] = {};
      put(shared_.rates, rates), put(shared_.drates, zeros);
    }
    get(rates, shared_.rates);
    Phases<R> phases;
    phases.advance(start, rates, shared_.heads[step % 2].scalars.dt, at_);
    return phases;
  }

  //   dturn_t = turning - sum over earlier tokens of (cross(Q, dQ) + cross(K, dK))
  //
  // `turning` is the thread's part of cross(Q, from_start dY S) - decay cross(S, dS).
  __device__ __forceinline__ void add(int step, float turning, const float (&crosses)[C::kOwn]) const {
    turning = row_sum(turning);
    if (p_.buffers.angle_offsets && work_.slice == 0) [[unlikely]] {
      turning += p_.buffers.angle_offsets[work_.state(p_.shape, step) * angle_pitch(p_.shape.d_state) + angle()];
    }
    float dturns[C::kOwn];
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) dturns[i] = -crosses[i];
    sum_along_tokens<false>(dturns, turning, at_);

    float rates[C::kOwn], drates[C::kOwn];
    get(rates, shared_.rates), get(drates, shared_.drates);
    const TokenFactors<R> dt(shared_.heads[step % 2].scalars.dt, at_);
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) drates[i] = fmaf(dturns[i], dt.own[i], drates[i]), dturns[i] *= rates[i];
    put(shared_.drates, drates);
    write_column_sums(shared_.dsteps[at_.warp], dturns, at_);
    if (p_.buffers.angle_sums && (step + 1 == work_.heads || has_own_angles())) [[unlikely]] {
      write_angle_sums(step, drates);
    }
  }

 private:
  using OwnRows = float2[C::kOctets][kThreads];

  __device__ __forceinline__ int angle() const { return angle_of(work_.panel, at_.thread); }
  __device__ __forceinline__ bool has_own_angles() const { return p_.in.angles.stride[2] != 0 || p_.angles_per_head; }

  __device__ __forceinline__ void put(OwnRows& to, const float (&x)[C::kOwn]) const {
#pragma unroll
    for (int i = 0; i < C::kOctets; ++i) to[i][at_.thread] = {x[2 * i], x[2 * i + 1]};
  }

  __device__ __forceinline__ void get(float (&x)[C::kOwn], const OwnRows& from) const {
#pragma unroll
    for (int i = 0; i < C::kOctets; ++i) {
      const float2 pair = from[i][at_.thread];
      x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
  }

  __device__ __forceinline__ void write_angle_sums(int step, const float (&drates)[C::kOwn]) const {
    float* to = work_.angle_sums[step] + 2 * at_.c * kBlockAngles + at_.thread / 4;
    const int remaining = work_.remaining - 2 * at_.c;
#pragma unroll
    for (int i = 0; i < C::kOwn; ++i) {
      ptx::store_global_if(token_of(i, 0) < remaining, to + token_of(i, 0) * kBlockAngles, drates[i]);
    }
  }

  const GradientParams& p_;
  GradientMemory<R>& shared_;
  const GradientWork<R>& work_ = shared_.work;
  const Place& at_;
};

}  // namespace mamba3::fragments
