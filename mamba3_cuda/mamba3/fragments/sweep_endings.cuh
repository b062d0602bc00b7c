// What each pass makes of a tile's result. `fill` starts the copies that `finish` will read a tile later, and `close`
// comes after the last tile. The replay's is in sweep_replay.cuh.
#pragma once

#include "mamba3/fragments/record.cuh"
#include "mamba3/fragments/sweep_layout.cuh"

namespace mamba3::fragments {

template <class T, int R, Pass kPass>
class EndingBase {
 public:
  __device__ __forceinline__ EndingBase(const SweepParams& p, MemoryOf<R, kPass>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  __device__ __forceinline__ void renew_place() { at_ = renewed(at_); }

 protected:
  using C = Columns<R>;

  __device__ __forceinline__ TokenBand<R>& band() const { return shared_.out[at_.warp]; }

  __device__ __forceinline__ void fill_band(TokenBand<R>& to, const Rows& rows, char* start, const Stretch& tile,
                                            const Stretch& later) const {
    const ChannelCursor from = shared_.cursor(rows, start, at_);
    to.fill(from, tile, at_);
    from.prefetch<C::kTokens>(later, at_);
  }

  __device__ __forceinline__ void write_rank(const float* x, const Stretch& tile, int rank = 0) const {
    band().template write<T>(x, shared_.cursor(p_.out, shared_.starts.out, at_), tile, at_, rank);
  }

  __device__ __forceinline__ float channel_mean(float sum) const { return __fdividef(sum, p_.shape.headdim); }

  // The columns past the end may be all zero.
  __device__ __forceinline__ float norm_factor(float squares) const {
    return rsqrtf(channel_mean(squares) + fmaxf(p_.options.norm_eps, 1e-30f));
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

  // The four lanes that share two channels add up four gradients of them, and lane c keeps sum c. So a sum over the
  // tiles takes a quarter of the registers.
  __device__ __forceinline__ float share_of(float (&sums)[4]) const {
    reduce_scatter<4, 2, 1>(sums, at_.lane);
    return sums[0];
  }

  // Adds to this block's part of a gradient of the lane's channel: the first of its two if c is even.
  __device__ __forceinline__ void write_sum(const View<4>& view, int rank, float sum) const {
    if (!view || rank >= p_.shape.rank) return;
    *view.at<float>(work_.place, work_.head, rank, first_channel(work_, at_) + at_.c % 2 * 8) += sum;
  }

  const SweepParams& p_;
  MemoryOf<R, kPass>& shared_;
  Place at_;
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
      for (int r = 0; r < R; ++r) {
        if (has_rank<R>(p_.shape, r)) this->write_rank(y + r * C::kPerRank, tile, r);
      }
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
    const float factors[2] = {this->norm_factor(sum.x), this->norm_factor(sum.y)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = __shfl_sync(kAllLanes, factors[i % 2], i / 2 * 4 + at_.c);
      y[i / 2 * 4 + i % 2] *= factor, y[i / 2 * 4 + i % 2 + 2] *= factor;
    }
  }

  // A norm over several slices is the gate kernel's.
  __device__ __forceinline__ void stage(const Accumulator& y, const Stretch& tile) const {
    const int first_token = 2 * ptx::opaque(at_.c);  // or the loop would keep these addresses in registers
    float* first =
        p_.out.template at<float>(tile.row, tile.token + first_token, 0, tile.head) + first_channel(work_, at_);
    const int rank_pitch = p_.out.stride[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int token = token_of(C::own(i), 0);
      float* to = first + (token * p_.shape.rank + C::rank(i)) * rank_pitch + 8 * C::half(i);
      ptx::store_global_if(token < tile.remaining - first_token && has_rank<R>(p_.shape, C::rank(i)), to, y[i]);
    }
  }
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
      for (int first = 0; first < R; first += 2) {
        float sums[4] = {};
#pragma unroll
        for (int i = first * C::kPerRank; i < min(32, (first + 2) * C::kPerRank); ++i) {
          float& sum = sums[2 * (C::rank(i) - first) + C::half(i)];
          sum = fmaf(dv[i], v[i], sum);
        }
        dmimo_v_[first / 2] += this->share_of(sums);
      }
    }
    if (p_.out) this->write_folded(dv, shared_.weights.mimo_v.own(at_), tile);
  }

  __device__ __forceinline__ void close() const {
#pragma unroll
    for (int first = 0; first < R; first += 2) this->write_sum(p_.sums.mimo_v, first + at_.c / 2, dmimo_v_[first / 2]);
  }

 private:
  float dmimo_v_[ceil_div(R, 2)] = {};  // the lane's shares, of two ranks each
};

// The output of tokens that are padding.
__device__ __forceinline__ void write_zeros(const SweepParams& p, const Work& work, Pass pass) {
  const int ranks = pass == Pass::kForward && (p.stages_y || p.options.keep_ranks) ? p.shape.rank : 1;
  const int size = bytes_of(p.out.element), vectors = kChannels * size / 16;
  const int channel = kChannels * work.slice + threadIdx.x % vectors * 16 / size;
  if (!p.out || channel >= p.shape.headdim) return;
#pragma unroll 1
  for (int token = work.sequence.begin + threadIdx.x / vectors; token < work.sequence.end;
       token += kThreads / vectors) {
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      const int64_t first = p.out.offset(work.sequence.row, token, r, work.head) + channel;
      *reinterpret_cast<uint4*>(static_cast<char*>(p.out.data) + first * size) = {};
    }
  }
}

}  // namespace mamba3::fragments
