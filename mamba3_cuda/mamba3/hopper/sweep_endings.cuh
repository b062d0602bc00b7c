// What each pass makes of a tile's result. `fetch` comes before the last product, `prepare` while it is under way, and
// `finish` after it.
#pragma once

#include "mamba3/hopper/sweep_channels.cuh"

namespace mamba3::hopper {

// Jumping over unused code stalls on the instruction cache, so whole tiles with these options have code of their own.
template <class S>
__device__ __forceinline__ bool has_usual_options(const SweepParams& p) {
  const Inputs& in = p.in;
  return S::kBackwards ||
         (!in.norm_weight && (S::R > 1 ? !p.options.keep_ranks : !(in.mimo_v || in.mimo_z || in.mimo_o)));
}

template <class S, bool kUsual>
struct TileContext {
  const SweepParams& p;
  const Course& course;
  typename S::Shared& shared;
  const Place& at;
  Channels<S>& channels;
  const typename S::Values& values;
  uint32_t step;

  template <int kHeight>
  __device__ __forceinline__ TokenFragment<S> read(const Tile<kHeight>& tile, int rank = 0) const {
    return channels.read(tile, kUsual ? S::kTokens : S::remaining_at(course, step), rank);
  }
};

// Sums an accumulator times `factors` over ranks.
template <class S, class Factors>
__device__ __forceinline__ void fold_ranks(float (&folded)[S::kTokens / 2], const float (&x)[32],
                                           const Factors& factors) {
  constexpr int kCount = S::kTokens / 2;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    folded[i % kCount] = i < kCount ? x[i] * factors[i] : fmaf(x[i], factors[i], folded[i % kCount]);
  }
}

template <class S, Pass = S::kPass>
struct Ending;

// y = sum over ranks of norm(Y) silu(z mimo_z) mimo_o
template <class S>
struct Ending<S, Pass::kForward> {
  static constexpr int kCount = S::kTokens / 2;
  TokenFragment<S> z;
  float gates[32];

  // Past the end, y is never stored. Without z, this reads a tile that is not used.
  __device__ __forceinline__ void fetch(const auto& t) { z = t.channels.read(t.values.z_then_out, S::kTokens); }

  template <bool kUsual>
  __device__ __forceinline__ void prepare(const TileContext<S, kUsual>& t) {
    const RankFactors<S> out(t.shared.weights.out, t.at);
    if (t.p.in.z) [[likely]] {
      const RankFactors<S> mimo_z(t.shared.weights.z, t.at);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float half = 0.5f * mimo_z[i];
        gates[i] = z[i % kCount] * fmaf(ptx::coarse_tanh(z[i % kCount] * half), half * out[i], half * out[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) gates[i] = out[i];
      wgmma::pin(gates);  // or these copies are made ahead of the branch
    }
  }

  template <bool kUsual>
  __device__ __forceinline__ void finish(const TileContext<S, kUsual>& t, float (&y)[32]) {
    if (!kUsual && t.p.in.norm_weight) {
      float factors[16];
      t.channels.normalise(y, factors);
    }
    if (!kUsual && S::R > 1 && t.p.options.keep_ranks) {
#pragma unroll
      for (int i = 0; i < 32; ++i) y[i] *= gates[i];
      t.channels.write(t.values, y);
    } else {
      float folded[kCount];
      fold_ranks<S>(folded, y, gates);
      t.channels.write(t.values, folded);
    }
  }

  __device__ __forceinline__ void close(const SweepParams&, const Channels<S>&) {}
};

// From dy back through the projection, the gate and the norm, to dz and dY.
template <class S>
struct Ending<S, Pass::kReplay> {
  using T = typename S::T;
  static constexpr int kCount = S::kTokens / 2;
  float dmimo_z[S::R][2] = {};  // before the factor of the output's weights
  float dout[S::R][2] = {}, dskip[1][2] = {};

  __device__ __forceinline__ void fetch(const auto&) {}
  __device__ __forceinline__ void prepare(const auto&) {}

  template <bool kGated, bool kUsual>
  __device__ __forceinline__ void through_gate(const TileContext<S, kUsual>& t, const float (&y)[32], float (&dy)[32]) {
    constexpr bool kWeighted = S::R > 1 || !kUsual;  // or else mimo_z and the output's weights are 1
    TokenFragment<S> z, given;
    float dz[kCount] = {};
    if constexpr (kGated) z = t.read(t.values.z_then_out);
#pragma unroll
    for (int r = 0; r < S::R; ++r) {
      if (r == 0 || !kUsual) given = t.read(t.values.dy, !kUsual && t.p.options.keep_ranks ? r : 0);
      const float2 out = kWeighted ? t.shared.weights.out[r][t.at.thread / 4] : float2{1, 1};
      const float2 mimo_z = kWeighted ? t.shared.weights.z[r][t.at.thread / 4] : float2{1, 1};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int h = i / 2 % 2;
        float upstream = given[i];
        if constexpr (kGated) {
          const float half = z[i] * (0.5f * pick(mimo_z, h)), tanh = ptx::coarse_tanh(half);
          const float gate = fmaf(half, tanh, half), closed = fmaf(tanh, -0.5f, 0.5f);
          const float dx = y[r * kCount + i] * fmaf(fmaf(gate, upstream, -upstream), closed, upstream);
          dz[i] = r == 0 ? dx * (pick(out, h) * pick(mimo_z, h)) : fmaf(dx, pick(out, h) * pick(mimo_z, h), dz[i]);
          if constexpr (kWeighted) dmimo_z[r][h] = fmaf(dx, z[i], dmimo_z[r][h]);
          upstream *= gate;
        }
        if constexpr (kWeighted) dout[r][h] = fmaf(upstream, y[r * kCount + i], dout[r][h]);
        dy[r * kCount + i] = upstream * pick(out, h);
      }
    }
    if constexpr (kGated) t.channels.write(t.values, dz);
  }

  template <bool kUsual>
  __device__ __forceinline__ void finish(const TileContext<S, kUsual>& t, float (&y)[32]) {
    const Inputs& in = t.p.in;
    const bool has_norm = !kUsual && in.norm_weight;
    float dy[32], factors[16], along_y[16];
    if (has_norm) t.channels.normalise(y, factors);
    in.z ? through_gate<true>(t, y, dy) : through_gate<false>(t, y, dy);
    if (has_norm) {
      t.channels.column_means(along_y, dy, y, [](float mean) { return mean; });
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        dy[i] = factors[i / 4 * 2 + i % 2] * fmaf(-y[i], along_y[i / 4 * 2 + i % 2], dy[i]);
      }
    }
    uint32_t packed[16];
    pack_all<T>(packed, dy);
    S::record_of(t.p, t.course, t.step).dy.store(t.at, t.at.lane, packed);

    // From v and not the rounded V: after a norm, dY is almost orthogonal to it.
    const TokenFragment<S> v = t.read(t.values.v);
    const RankFactors<S> mimo_v(t.shared.weights.v, t.at);
#pragma unroll
    for (int first = 0; first < 32; first += kCount) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i / 2 % 2] = fmaf(dy[first + i], v[i], sums[i / 2 % 2]);
      dskip[0][0] += sums[0] * mimo_v[first], dskip[0][1] += sums[1] * mimo_v[first + 2];
    }
  }

  __device__ __forceinline__ void close(const SweepParams& p, const Channels<S>& channels) {
    channels.write_sums(p.sums.mimo_z, dmimo_z);
    channels.write_sums(p.sums.out, dout);
    channels.write_sums(p.sums.skip, dskip);
  }
};

// dv = sum over ranks of dV mimo_v
template <class S>
struct Ending<S, Pass::kAdjoint> {
  static constexpr int kCount = S::kTokens / 2;
  float dmimo_v[S::R][2] = {};

  __device__ __forceinline__ void fetch(const auto&) {}
  __device__ __forceinline__ void prepare(const auto&) {}

  template <bool kUsual>
  __device__ __forceinline__ void finish(const TileContext<S, kUsual>& t, float (&dv)[32]) {
    if (t.p.sums.mimo_v) {
      const TokenFragment<S> v = t.read(t.values.v_then_out);
#pragma unroll
      for (int i = 0; i < 32; ++i) dmimo_v[i / kCount][i / 2 % 2] += dv[i] * v[i % kCount];
    }
    if (!t.p.out) return;
    float folded[kCount];
    fold_ranks<S>(folded, dv, RankFactors<S>(t.shared.weights.v, t.at));
    t.channels.write(t.values, folded);
  }

  __device__ __forceinline__ void close(const SweepParams& p, const Channels<S>& channels) {
    channels.write_sums(p.sums.mimo_v, dmimo_v);
  }
};

}  // namespace mamba3::hopper
