// What each pass makes of a tile's result. `fill` starts the copies that `finish` will read a tile later, and `close`
// comes after the last tile.
#pragma once

#include "mamba3/fragments/record.cuh"
#include "mamba3/fragments/sweep_layout.cuh"

namespace mamba3::fragments {

template <class T, int R, Pass kPass>
class EndingBase {
 public:
  __device__ __forceinline__ EndingBase(const SweepParams& p, MemoryOf<R, kPass>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

 protected:
  using C = Columns<R>;

  __device__ __forceinline__ TokenBand<R>& band() const { return shared_.out[at_.warp]; }

  __device__ __forceinline__ void fill_band(TokenBand<R>& to, const Rows& rows, char* start, const Stretch& tile,
                                            const Stretch& later) const {
    const ChannelCursor from(rows, start, at_);
    to.fill(from, tile, at_);
    from.prefetch<C::kTokens>(later, at_);
  }

  __device__ __forceinline__ void write_rank(const float* x, const Stretch& tile, int rank = 0) const {
    band().template write<T>(x, {p_.out, shared_.starts.out, at_}, tile, at_, rank);
  }

  // Writes the sum over ranks of x times `factors`.
  __device__ __forceinline__ void write_folded(const Accumulator& x, const RowFactors<R>& factors,
                                               const Stretch& tile) const {
    float folded[C::kPerRank];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      folded[i % C::kPerRank] = i < C::kPerRank ? x[i] * factors[i] : fmaf(x[i], factors[i], folded[i % C::kPerRank]);
    }
    write_rank(folded, tile);
  }

  // Adds up a gradient over the lanes that share its channels, and stores it as this block's part.
  template <int kRanks>
  __device__ __forceinline__ void write_sums(const View<4>& view, const float (&sums)[kRanks][2]) const {
    if (!view) return;
#pragma unroll
    for (int i = 0; i < 2 * kRanks; ++i) {
      const float sum = row_sum(sums[i / 2][i % 2]);
      if (at_.c == 0) *view.at<float>(work_.place, work_.head, i / 2, first_channel(work_, at_) + i % 2 * 8) = sum;
    }
  }

  const SweepParams& p_;
  MemoryOf<R, kPass>& shared_;
  const Place& at_;
  const Work& work_ = shared_.work;
};

template <class T, int R, Pass kPass>
class Ending;

// y = sum over ranks of norm(Y) silu(z mimo_z) mimo_o
template <class T, int R>
class Ending<T, R, Pass::kForward> : public EndingBase<T, R, Pass::kForward> {
  using Base = EndingBase<T, R, Pass::kForward>;
  using Base::at_, Base::band, Base::p_, Base::shared_, Base::work_, typename Base::C;

 public:
  using Base::Base;

  __device__ __forceinline__ void fill(const Stretch& tile, const Stretch& later) const {
    if (p_.in.z) this->fill_band(band(), p_.in.z, shared_.starts.z, tile, later);
  }

  __device__ __forceinline__ void finish(Accumulator& y, const Stretch& tile) const {
    if (p_.in.norm_weight) [[unlikely]] {
      if (p_.stages_y) return stage(y, tile);
      normalise(y);
    }
    if (p_.in.z) [[likely]] {
      const TokenValues<T, R> z = band().template read<T>(at_);
      const RowFactors<R> mimo_z = shared_.weights.mimo_z.own(at_);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float half = z[i] * (0.5f * mimo_z[i]);
        y[i] *= fmaf(half, ptx::coarse_tanh(half), half);
      }
    }
    const RowFactors<R> out = shared_.weights.out.own(at_);
    if (R > 1 && p_.options.keep_ranks) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 32; ++i) y[i] *= out[i];
#pragma unroll
      for (int r = 0; r < R; ++r) this->write_rank(y + r * C::kPerRank, tile, r);
    } else {
      this->write_folded(y, out, tile);
    }
  }

  __device__ __forceinline__ void close() const {}

 private:
  // Divides each column by its root mean square. The sweep's barriers keep one tile's squares from the next one's.
  __device__ __forceinline__ void normalise(Accumulator& y) const {
    float squares[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int low = i / 2 * 4 + i % 2;
      squares[i] = fmaf(y[low], y[low], y[low + 2] * y[low + 2]);
    }
    reduce_scatter<16>(squares, at_.lane);
    shared_.squares[at_.warp][at_.lane] = {squares[0], squares[1]};
    __syncthreads();
    float2 sum = {};
#pragma unroll
    for (const auto& part : shared_.squares) sum.x += part[at_.lane].x, sum.y += part[at_.lane].y;
    const float eps = fmaxf(p_.options.norm_eps, 1e-30f);  // the columns past the end may be all zero
    const float factors[2] = {rsqrtf(sum.x / kChannels + eps), rsqrtf(sum.y / kChannels + eps)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = __shfl_sync(kAllLanes, factors[i % 2], i / 2 * 4 + at_.c);
      y[i / 2 * 4 + i % 2] *= factor, y[i / 2 * 4 + i % 2 + 2] *= factor;
    }
  }

  // A norm over two slices is the gate kernel's.
  __device__ __forceinline__ void stage(const Accumulator& y, const Stretch& tile) const {
    const int first_token = 2 * ptx::opaque(at_.c);  // or the loop would keep these addresses in registers
    float* first =
        p_.out.template at<float>(tile.row, tile.token + first_token, 0, tile.head) + first_channel(work_, at_);
    const int rank_pitch = p_.out.stride[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int token = token_of(C::own(i), 0);
      float* to = first + (token * R + C::rank(i)) * rank_pitch + 8 * C::half(i);
      ptx::store_global_if(token < tile.remaining - first_token, to, y[i]);
    }
  }
};

// From dy back through the projection and the gate, to dz and dY.
template <class T, int R>
class Ending<T, R, Pass::kReplay> : public EndingBase<T, R, Pass::kReplay> {
  using Base = EndingBase<T, R, Pass::kReplay>;
  using Base::at_, Base::band, Base::p_, Base::shared_, typename Base::C;

 public:
  using Base::Base;

  __device__ __forceinline__ void fill(const Stretch& tile, const Stretch& later) const {
    if (p_.in.z) this->fill_band(band(), p_.in.z, shared_.starts.z, tile, later);
    this->fill_band(shared_.dy[0][at_.warp], p_.dy, shared_.starts.dy, tile, later);
#pragma unroll 1
    for (int r = 1; r < R && p_.options.keep_ranks; ++r) {
      shared_.dy[r][at_.warp].fill({p_.dy, shared_.starts.dy, at_}, tile, at_, r);
    }
  }

  __device__ __forceinline__ void finish(Accumulator& y, const TokenValues<T, R>& v, Record<R>& record,
                                         const Stretch& tile) {
    p_.in.z ? differentiate<true>(y, v, record, tile) : differentiate<false>(y, v, record, tile);
  }

  __device__ __forceinline__ void close() const {
    this->write_sums(p_.sums.mimo_z, dmimo_z_);
    this->write_sums(p_.sums.out, dout_);
    this->write_sums(p_.sums.skip, dskip_);
  }

 private:
  template <bool kGated>
  __device__ __forceinline__ void differentiate(Accumulator& y, const TokenValues<T, R>& v, Record<R>& record,
                                                const Stretch& tile) {
    const RowFactors<R> mimo_z = shared_.weights.mimo_z.own(at_), out = shared_.weights.out.own(at_);
    TokenValues<T, R> z, dy;
    if constexpr (kGated) z = band().template read<T>(at_);
    float dz[C::kPerRank], along_v[R][2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int r = C::rank(i), h = C::half(i), own = i % C::kPerRank;
      if (own == 0) dy = shared_.dy[p_.options.keep_ranks ? r : 0][at_.warp].template read<T>(at_);
      float upstream = dy[i];
      if constexpr (kGated) {
        // With x = z mimo_z: silu(x) = x/2 (1 + tanh(x/2)), and its slope is 1 + (silu(x) - 1) (1 - sigmoid(x)).
        const float half = z[i] * (0.5f * mimo_z[i]), tanh = ptx::coarse_tanh(half);
        upstream *= fmaf(half, tanh, half);
        const float dx = y[i] * fmaf(upstream - dy[i], fmaf(tanh, -0.5f, 0.5f), dy[i]);
        dz[own] = r == 0 ? dx * (out[i] * mimo_z[i]) : fmaf(dx, out[i] * mimo_z[i], dz[own]);
        dmimo_z_[r][h] = fmaf(dx, z[i], dmimo_z_[r][h]);
      }
      dout_[r][h] = fmaf(upstream, y[i], dout_[r][h]);
      y[i] = upstream * out[i];  // now dY
      along_v[r][h] = fmaf(y[i], v[i], along_v[r][h]);
      if (i % 8 == 7) record.dy.store(i / 8, Fragment::of<T>(y + i - 7), at_);
    }
    const RowFactors<R> mimo_v = shared_.weights.mimo_v.own(at_);
#pragma unroll
    for (int i = 0; i < 2 * R; ++i) dskip_[0][i % 2] += along_v[i / 2][i % 2] * mimo_v.by_rank[i / 2][i % 2];
    if (kGated && p_.out) this->write_rank(dz, tile);
  }

  float dmimo_z_[R][2] = {};  // before the factor of the output's weights
  float dout_[R][2] = {}, dskip_[1][2] = {};
};

// dv = sum over ranks of dV mimo_v
template <class T, int R>
class Ending<T, R, Pass::kAdjoint> : public EndingBase<T, R, Pass::kAdjoint> {
  using Base = EndingBase<T, R, Pass::kAdjoint>;
  using Base::at_, Base::band, Base::p_, Base::shared_, typename Base::C;

 public:
  using Base::Base;

  __device__ __forceinline__ void fill(const Stretch& tile, const Stretch& later) const {
    if (p_.sums.mimo_v) this->fill_band(band(), p_.in.v, shared_.starts.v, tile, later);
  }

  __device__ __forceinline__ void finish(Accumulator& dv, const Stretch& tile) {
    if (p_.sums.mimo_v) {
      const TokenValues<T, R> v = band().template read<T>(at_);
#pragma unroll
      for (int i = 0; i < 32; ++i) dmimo_v_[C::rank(i)][C::half(i)] += dv[i] * v[i];
    }
    if (p_.out) this->write_folded(dv, shared_.weights.mimo_v.own(at_), tile);
  }

  __device__ __forceinline__ void close() const { this->write_sums(p_.sums.mimo_v, dmimo_v_); }

 private:
  float dmimo_v_[R][2] = {};
};

// The output of tokens that are padding.
__device__ __forceinline__ void write_zeros(const SweepParams& p, const Work& work, Pass pass) {
  const int ranks = pass == Pass::kForward && (p.stages_y || p.options.keep_ranks) ? p.shape.rank : 1;
  const int size = bytes_of(p.out.element), vectors = kChannels * size / 16;
  if (!p.out) return;
#pragma unroll 1
  for (int token = work.sequence.begin + threadIdx.x / vectors; token < work.sequence.end;
       token += kThreads / vectors) {
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      const int64_t first = p.out.offset(work.sequence.row, token, r, work.head) + kChannels * work.slice;
      reinterpret_cast<uint4*>(static_cast<char*>(p.out.data) + first * size)[threadIdx.x % vectors] = {};
    }
  }
}

}  // namespace mamba3::fragments
