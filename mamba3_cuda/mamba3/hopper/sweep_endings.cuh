// What each pass makes of a tile's result. `fetch` comes before the last product, `prepare` while it is under way, and
// `finish` after it.
#pragma once

#include "mamba3/hopper/sweep_channels.cuh"

namespace mamba3::hopper {

// Jumping over unused code stalls on the instruction cache, so whole tiles with the usual options have code of their
// own, with a gate and without.
enum class TileCode { kAny, kGated, kUngated };

template <class S>
__device__ __forceinline__ TileCode code_of_whole_tiles(const SweepParams& p) {
  const Inputs& in = p.in;
  if (S::kBackwards) return TileCode::kUngated;
  if (in.norm_weight || (S::R > 1 ? p.options.keep_ranks : in.mimo_v || in.mimo_z || in.mimo_o)) return TileCode::kAny;
  return in.z ? TileCode::kGated : TileCode::kUngated;
}

template <class S, TileCode kCode>
struct TileContext {
  static constexpr bool kUsual = kCode != TileCode::kAny;
  static constexpr bool kWeighted = S::R > 1 || !kUsual;  // or else the weights of the channels are 1

  const SweepParams& p;
  const Strand& strand;
  const Course& course;
  typename S::Shared& shared;
  const Place& at;
  Channels<S>& channels;
  const typename S::Values& values;
  uint32_t step;

  // z is then read even if it is not used, or ptxas would keep the last tile's.
  static constexpr bool may_be_gated() { return kCode != TileCode::kUngated; }
  __device__ __forceinline__ bool is_gated() const { return kUsual ? kCode == TileCode::kGated : bool(p.in.z); }

  __device__ __forceinline__ RankFactors<S> half_z() const {
    return kWeighted ? RankFactors<S>(shared.weights.half_z, at) : RankFactors<S>(0.5f);
  }
  __device__ __forceinline__ RankFactors<S> out() const {
    return kWeighted ? RankFactors<S>(shared.weights.out, at) : RankFactors<S>(is_gated() ? 0.5f : 1.f);
  }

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

// y = sum over ranks of norm(Y) silu(z mimo_z) mimo_o, with silu(2 x) = x (1 + tanh(x))
template <class S>
struct Ending<S, Pass::kForward> {
  static constexpr int kCount = S::kTokens / 2;
  TokenFragment<S> z;
  float gates[32];  // with several ranks, before the factor z, which they share

  // Past the end, y is never stored.
  __device__ __forceinline__ void fetch(const auto& t) {
    if (t.may_be_gated()) z = t.channels.read(t.values.z_then_out, S::kTokens);
  }

  __device__ __forceinline__ void prepare(const auto& t) {
    const RankFactors<S> out = t.out();
    if (t.is_gated()) [[likely]] {
      const RankFactors<S> half_z = t.half_z();
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float factor = S::R == 1 ? z[i] * out[i] : out[i];
        gates[i] = fmaf(ptx::coarse_tanh(z[i % kCount] * half_z[i]), factor, factor);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) gates[i] = out[i];
      if (!t.kUsual) wgmma::pin(gates);  // or these copies are made ahead of the branch
    }
  }

  __device__ __forceinline__ void finish(const auto& t, float (&y)[32]) {
    if (!t.kUsual && t.p.in.norm_weight) {
      float factors[16];
      t.channels.normalise(y, factors);
    }
    const auto write = [&]<int kWritten>(float (&x)[kWritten]) {
      if (S::R > 1 && t.is_gated()) {
#pragma unroll
        for (int i = 0; i < kWritten; ++i) x[i] *= z[i % kCount];
      }
      t.channels.write(t.values, x);
    };
    if (!t.kUsual && S::R > 1 && t.p.options.keep_ranks) {
#pragma unroll
      for (int i = 0; i < 32; ++i) y[i] *= gates[i];
      write(y);
    } else {
      float folded[kCount];
      fold_ranks<S>(folded, y, gates);
      write(folded);
    }
  }

  __device__ __forceinline__ void close(const SweepParams&, const Channels<S>&) {}
};

// From dy back through the projection, the gate and the norm, to dz and dY.
template <class S>
struct Ending<S, Pass::kReplay> {
  using T = typename S::T;
  static constexpr int kCount = S::kTokens / 2;
  float dmimo_z[S::R][2] = {};  // twice that, and before the factor of the output's weights
  float dout[S::R][2] = {}, dskip[1][2] = {};
  TokenFragment<S> z, given;

  // Where there are registers for it.
  static constexpr bool reads_early(bool is_usual) { return is_usual && S::R > 1; }

  __device__ __forceinline__ void fetch(const auto&) {}

  __device__ __forceinline__ void prepare(const auto& t) {
    if (reads_early(t.kUsual)) read_gate(t);
  }

  __device__ __forceinline__ void read_gate(const auto& t) {
    if (t.may_be_gated()) z = t.read(t.values.z_then_out);
    given = t.read(t.values.dy);
  }

  // With x = z mimo_z / 2, the gate is x (1 + tanh(x)), and its slope (1 + tanh(x)) (1 + x - x tanh(x)).
  template <bool kGated>
  __device__ __forceinline__ void through_gate(const auto& t, const float (&y)[32], float (&dy)[32]) {
    const RankFactors<S> half_z = t.half_z(), out = t.out();
    float dz[kCount];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int r = i / kCount, own = i % kCount, h = i / 2 % 2;
      if (!t.kUsual && r > 0 && own == 0) given = t.read(t.values.dy, t.p.options.keep_ranks ? r : 0);
      if constexpr (kGated) {
        const float x = z[own] * half_z[i], tanh = ptx::coarse_tanh(x);
        const float opened = fmaf(given[own], tanh, given[own]), with_y = opened * y[i];
        const float dx = fmaf(with_y, fmaf(-x, tanh, x), with_y);
        dz[own] = r == 0 ? dx * out[i] : fmaf(dx, out[i], dz[own]);
        if (t.kWeighted) dmimo_z[r][h] = fmaf(dx, z[own], dmimo_z[r][h]), dout[r][h] = fmaf(with_y, x, dout[r][h]);
        dy[i] = opened * (z[own] * out[i]);
      } else {
        if (t.kWeighted) dout[r][h] = fmaf(given[own], y[i], dout[r][h]);
        dy[i] = given[own] * out[i];
      }
    }
    if constexpr (kGated) t.channels.write(t.values, dz);
  }

  __device__ __forceinline__ void finish(const auto& t, float (&y)[32]) {
    const bool has_norm = !t.kUsual && t.p.in.norm_weight;
    float dy[32], factors[16], along_y[16];
    if (has_norm) t.channels.normalise(y, factors);
    if (!reads_early(t.kUsual)) read_gate(t);
    t.is_gated() ? through_gate<true>(t, y, dy) : through_gate<false>(t, y, dy);
    if (has_norm) {
      t.channels.column_means(along_y, dy, y, [](float mean) { return mean; });
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        dy[i] = factors[i / 4 * 2 + i % 2] * fmaf(-y[i], along_y[i / 4 * 2 + i % 2], dy[i]);
      }
    }
    uint32_t packed[16];
    pack_all<T>(packed, dy);
    S::record_of(t.p, t.strand, t.course, t.step).dy.store(t.at, t.at.lane, packed);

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
    channels.write_sums(p.sums.mimo_z, dmimo_z, 0.5f);
    channels.write_sums(p.sums.out, dout);
    channels.write_sums(p.sums.skip, dskip);
  }
};

// dv = sum over ranks of dV mimo_v
template <class S>
struct Ending<S, Pass::kAdjoint> {
  static constexpr int kCount = S::kTokens / 2;
  float dmimo_v[S::R][2] = {};
  TokenFragment<S> v;

  __device__ __forceinline__ void fetch(const auto&) {}

  // Without mimo_v, this reads a tile that is not used.
  __device__ __forceinline__ void prepare(const auto& t) {
    if (S::R > 1) v = t.read(t.values.v_then_out);
  }

  __device__ __forceinline__ void finish(const auto& t, float (&dv)[32]) {
    const RankFactors<S> mimo_v(t.shared.weights.v, t.at);
    if (t.p.sums.mimo_v) {
      if (S::R == 1) v = t.read(t.values.v_then_out);
#pragma unroll
      for (int i = 0; i < 32; ++i) dmimo_v[i / kCount][i / 2 % 2] += dv[i] * v[i % kCount];
    }
    if (!t.p.out) return;
    float folded[kCount];
    fold_ranks<S>(folded, dv, mimo_v);
    t.channels.write(t.values, folded);
  }

  __device__ __forceinline__ void close(const SweepParams& p, const Channels<S>& channels) {
    channels.write_sums(p.sums.mimo_v, dmimo_v);
  }
};

}  // namespace mamba3::hopper
