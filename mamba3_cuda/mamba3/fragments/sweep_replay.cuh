// The replay's ending: from dy back through the projection, the gate and the norm, to dz and dY.
//
// With n = norm(Y) = factor Y, and dn = dy silu(z mimo_z) out:            dY = factor (dn - n mean over P of (n dn))
#pragma once

#include "mamba3/fragments/sweep_endings.cuh"

namespace mamba3::fragments {

template <class T, int R>
class Ending<T, R, Pass::kReplay> : public EndingBase<T, R, Pass::kReplay> {
  using Base = EndingBase<T, R, Pass::kReplay>;
  using Base::at_, Base::band, Base::p_, Base::shared_, Base::work_, typename Base::C;

 public:
  using Base::Base;

  __device__ __forceinline__ void fill(const Stretch& tile, const Stretch& later) const {
    if (p_.in.z) this->fill_band(band(), p_.in.z, shared_.starts.z, tile, later);
    this->fill_band(shared_.dy[0][at_.warp], p_.dy, shared_.starts.dy, tile, later);
#pragma unroll 1
    for (int r = 1; r < R && r < p_.shape.rank && p_.options.keep_ranks; ++r) {
      shared_.dy[r][at_.warp].fill(shared_.cursor(p_.dy, shared_.starts.dy, at_), tile, at_, r);
    }
  }

  __device__ __forceinline__ void finish(Accumulator& y, const TokenValues<T, R>& v, uint32_t number,
                                         const Stretch& tile) {
    Record<R>& record = Record<R>::of(p_.records, p_.sizes, number);
    if (std::is_same_v<T, bf16> || !p_.in.norm_weight) [[likely]] {  // bfloat16 is widened under the norm
      return p_.in.z ? differentiate<Form::kGated>(y, v, record, tile)
                     : differentiate<Form::kPlain>(y, v, record, tile);
    }
    const float4 sums = p_.norm_sums && !p_.finds_norms ? sums_of_head(number) : sums_of_strand(y);
    if (p_.finds_norms) {
      if (at_.warp == 0) recorded_sums(number) = sums;
      return;
    }
    const float first = this->norm_factor(sums.x), second = this->norm_factor(sums.y);
    const Norms norms{{first, second}, {first * this->channel_mean(sums.z), second * this->channel_mean(sums.w)}};
    differentiate<Form::kNormed>(y, v, record, tile, norms);
  }

  __device__ __forceinline__ void close() const {
#pragma unroll
    for (int r = 0; r < R; ++r) this->write_sum(at_.c < 2 ? p_.sums.mimo_z : p_.sums.out, r, dweights_[r]);
    const float dskip[2] = {row_sum(dskip_[0]), row_sum(dskip_[1])};
    if (at_.c < 2) this->write_sum(p_.sums.skip, 0, at_.c ? dskip[1] : dskip[0]);
  }

 private:
  enum class Form { kPlain, kGated, kNormed };  // the last with or without a gate

  // Of columns 2 lane and 2 lane + 1.
  struct Norms {
    float factor[2], along[2];  // along is the mean of n dn
  };

  // Called for each element in turn. Reading a block only when it is due spares registers. Ranks of padding have
  // weights of zero, and any numbers serve them.
  __device__ __forceinline__ void read_up_to(int i, TokenValues<T, R>& dy, TokenValues<T, R>* z) const {
    const int rank = C::rank(i), own = i % C::kPerRank;
    if (own % 8 != 0) return;
    const bool has_own = p_.options.keep_ranks && has_rank<R>(p_.shape, rank);
    dy.blocks[own / 8] = shared_.dy[has_own ? rank : 0][at_.warp].read_block(own / 8, at_);
    if (!z || rank > 0) return;
    z->blocks[own / 8] = band().read_block(own / 8, at_);
    __syncwarp();  // dz takes its place
  }

  // The sums of Y Y in the lane's two columns, and then those of Y dn. The sweep's barriers keep one tile's parts from
  // the next one's.
  __device__ __forceinline__ float4 sums_of_strand(const Accumulator& y) const {
    const RowFactors<R> mimo_z = shared_.weights.mimo_z.own(at_), out = shared_.weights.out.own(at_);
    TokenValues<T, R> dy, z;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float sums[8] = {};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int i = 8 * block + k;
        read_up_to(i, dy, &z);
        const float gate = p_.in.z ? coarse_silu(z[i] * mimo_z[i]) : 1;
        float* own = sums + k / 4 * 4 + k % 2;
        own[0] = fmaf(y[i], y[i], own[0]), own[2] = fmaf(y[i], dy[i] * gate * out[i], own[2]);
      }
      reduce_scatter<8>(sums, at_.lane);
      (&shared_.norm_sums[at_.warp][8 * block + at_.g / 4 * 4 + at_.c].x)[at_.g % 4] = sums[0];
    }
    __syncthreads();
    float4 total = {};
#pragma unroll
    for (const auto& part : shared_.norm_sums) add(total, part[at_.lane]);
    return total;
  }

  // Those of all its slices, which an earlier replay has recorded.
  __device__ __forceinline__ float4 sums_of_head(uint32_t number) const {
    float4 total = {};
#pragma unroll 1
    for (int slice = 0; slice < slices(p_.shape); ++slice) add(total, recorded_sums(number - work_.slice + slice));
    return total;
  }

  __device__ __forceinline__ float4& recorded_sums(uint32_t number) const {
    return element_at<float4>(p_.norm_sums + 4 * ptx::opaque(at_.lane), number, sizeof(float) * kNormSums);
  }

  static __device__ __forceinline__ void add(float4& sum, float4 x) {
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }

  template <Form kForm>
  __device__ __forceinline__ void differentiate(Accumulator& y, const TokenValues<T, R>& v, Record<R>& record,
                                                const Stretch& tile, const Norms& norms = {}) {
    constexpr bool kNormed = kForm == Form::kNormed;
    const bool is_gated = kNormed ? bool(p_.in.z) : kForm == Form::kGated;
    TokenValues<T, R> dy, z;
    float dz[C::kPerRank], factor[2], along[2];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      // In this loop, so that only one rank's are loaded at a time.
      const RowFactors<R> mimo_z = shared_.weights.mimo_z.own(at_), out = shared_.weights.out.own(at_);
      float dweights[4] = {}, along_v[2] = {};
#pragma unroll
      for (int own = 0; own < C::kPerRank; ++own) {
        const int i = r * C::kPerRank + own, h = C::half(i);
        read_up_to(i, dy, kForm == Form::kPlain ? nullptr : &z);
        if constexpr (kNormed) {
          if (h == 0) {
            factor[i % 2] = __shfl_sync(kAllLanes, norms.factor[i % 2], i / 4 * 4 + at_.c);
            along[i % 2] = __shfl_sync(kAllLanes, norms.along[i % 2], i / 4 * 4 + at_.c);
          }
          y[i] *= factor[i % 2];
        }
        float upstream = dy[i];
        if constexpr (kForm != Form::kPlain) {
          // With x = z mimo_z: silu(x) = x/2 (1 + tanh(x/2)), and its slope is 1 + (silu(x) - 1) (1 - sigmoid(x)).
          const float half = z[i] * (0.5f * mimo_z[i]), tanh = ptx::coarse_tanh(half);
          if (is_gated) upstream *= fmaf(half, tanh, half);
          const float dx = y[i] * fmaf(upstream - dy[i], fmaf(tanh, -0.5f, 0.5f), dy[i]);
          dz[own] = r == 0 ? dx * (out[i] * mimo_z[i]) : fmaf(dx, out[i] * mimo_z[i], dz[own]);
          if (r == R - 1 && i % 2) band().template put<T>(own - 1, dz[own - 1], dz[own], at_);
          if (is_gated) dweights[h] = fmaf(dx, z[i], dweights[h]);
        }
        dweights[2 + h] = fmaf(upstream, y[i], dweights[2 + h]);
        y[i] = kNormed ? factor[i % 2] * fmaf(-y[i], along[i % 2], upstream * out[i]) : upstream * out[i];  // now dY
        along_v[h] = fmaf(y[i], v[i], along_v[h]);
        if (i % 8 == 7) record.dy.store(i / 8, Fragment::of<T>(y + i - 7), at_);
      }
      dweights_[r] += this->share_of(dweights);
      const RowFactors<R> mimo_v = shared_.weights.mimo_v.own(at_);
#pragma unroll
      for (int h = 0; h < 2; ++h) dskip_[h] = fmaf(along_v[h], mimo_v.by_rank[r][h], dskip_[h]);
    }
    if (is_gated && p_.out) band().send(shared_.cursor(p_.out, shared_.starts.out, at_), tile, at_);
  }

  // The lane's share of the gradients of mimo_z, before the factor of the output's weights, and of those weights.
  float dweights_[R] = {};
  float dskip_[2] = {};
};

}  // namespace mamba3::fragments
