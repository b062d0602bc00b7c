// What a sweep makes of a tile's result, which has a row for each rank of each token.
#pragma once

#include "mamba3/portable/sweep_layout.cuh"

namespace mamba3::portable {

template <class T>
class SweepEnding {
 public:
  __device__ __forceinline__ SweepEnding(const SweepParams& p, SweepMemory<T>& shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void write(const Panel<float>& result, const Stripe& stripe, Step step) const {
    if (!p_.out) return;
    if (p_.ending == Ending::kRaw) return write_raw(result, stripe, step);
    const bool is_gated = p_.ending == Ending::kGated;
    if (is_gated && (p_.in.norm_weight || p_.options.keep_ranks)) [[unlikely]] {
      return write_tokens<false>(result, step, bool(p_.in.z));
    }
    if (is_gated && p_.in.z) {
      write_tokens<true>(result, step, true);
    } else {
      write_tokens<true>(result, step, false);
    }
  }

  // dmimo_v = sum over tokens of dV v. A thread has one channel of every fourth rank.
  __device__ __forceinline__ void add_mimo_v(const Panel<float>& result) const {
    const int tokens = p_.tiling.tokens;
    const unsigned column = threadIdx.x % kChannels;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int r = threadIdx.x / kChannels + 4 * i;
      if (r >= p_.shape.rank) break;
      float sum = shared_.dmimo_v[i][threadIdx.x];
#pragma unroll 4
      for (int token = 0; token < tokens; ++token) {
        sum = fmaf(result.at[r * tokens + token][column], float(shared_.weighted.at[token][column]), sum);
      }
      shared_.dmimo_v[i][threadIdx.x] = sum;
    }
  }

  __device__ __forceinline__ void write_mimo_v() const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int r = threadIdx.x / kChannels + 4 * i, channel = kChannels * work_.slice + threadIdx.x % kChannels;
      if (r < p_.shape.rank)
        *p_.sums.mimo_v.at<float>(work_.place, work_.head, r, channel) = shared_.dmimo_v[i][threadIdx.x];
    }
  }

  // The output of tokens that are padding.
  __device__ __forceinline__ void write_zeros() const {
    const bool keeps_ranks = p_.ending == Ending::kRaw || (p_.ending == Ending::kGated && p_.options.keep_ranks);
#pragma unroll 1
    for (int token = threadIdx.x / 16; p_.out && token < work_.sequence.length(); token += kThreads / 16) {
#pragma unroll 1
      for (int r = 0; r < (keeps_ranks ? p_.shape.rank : 1); ++r) {
        store({0, 0, 0, 0}, shared_.out_cursor, 0, token, r);
      }
    }
  }

 private:
  // The staged rows are padded and aligned.
  __device__ __forceinline__ void write_raw(const Panel<float>& result, const Stripe& stripe, Step step) const {
    const TileRow& row = stripe.row;
    const Cursor& out = shared_.out_cursor;
    const auto write_as = [&]<class Stored>(Stored) {
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        float y[8];
        load_eight(y, &result.at[row.index + down][Stripe::column()]);
        Stored* to = out.at<Stored>(step.index, row.token + down, row.rank) + Stripe::column();
        if (row.rank < p_.shape.rank && static_cast<int>(row.token) + down < step.remaining) store_eight(to, y);
      }
    };
    kIsWide<T> || p_.out.element == Element::kFloat32 ? write_as(float{}) : write_as(T{});
  }

  // A thread has four channels of every sixteenth token. With kPlain there is no norm, and the ranks are summed.
  template <bool kPlain>
  __device__ __forceinline__ void write_tokens(const Panel<float>& result, Step step, bool has_z) const {
    const unsigned column = threadIdx.x % 16 * 4, tokens = p_.tiling.tokens;
    const bool keeps_ranks = !kPlain && p_.options.keep_ranks;
    const Cursor& weights = shared_.cursors.channel_weights;
    const float* out = weights.at<float>(0, p_.ending == Ending::kGated ? Weights::kOut : Weights::kMimoV) + column;
    const float* mimo_z = weights.at<float>(0, Weights::kMimoZ) + column;
    const unsigned pitch = p_.tiling.slices * kChannels;
#pragma unroll 1
    for (unsigned token = threadIdx.x / 16; token < tokens; token += kThreads / 16) {
      const bool exists = static_cast<int>(token) < step.remaining;
      float z[4], sum[4] = {};
      if (has_z) load_four(z, &shared_.weighted.at[token][column]);
      const float *own_out = out, *own_mimo_z = mimo_z;
      const auto* row = &result.at[token];
#pragma unroll 1
      for (unsigned r = 0; r < p_.shape.rank; ++r) {
        float y[4], factors[4], spread[4];
        load_four(y, *row + column), load_four(factors, own_out);
        if (has_z) {
          load_four(spread, own_mimo_z);
#pragma unroll
          for (int i = 0; i < 4; ++i) factors[i] *= gate_silu<T>(z[i] * spread[i]);
        }
        if (!kPlain && p_.in.norm_weight) {
          const float squares = lane_sum<1, 8>(y[0] * y[0] + y[1] * y[1] + y[2] * y[2] + y[3] * y[3]);
#pragma unroll
          for (float& x : y) x *= norm_factor(squares, p_.shape.headdim, p_.options.norm_eps);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] = fmaf(y[i], factors[i], keeps_ranks ? 0.f : sum[i]);
        if (keeps_ranks && exists) store(sum, shared_.out_cursor, step.index, token, r);
        own_out += pitch, own_mimo_z += pitch, row += tokens;
      }
      if (!keeps_ranks && exists) store(sum, shared_.out_cursor, step.index, token, 0);
    }
  }

  static __device__ __forceinline__ void store(const float (&x)[4], const Cursor& out, int step, int token, int rank) {
    const int column = threadIdx.x % 16 * 4;
    const auto store_as = [&](auto* to) {
      if (out.is_aligned) [[likely]] {
        if (column < out.width) store_four(to, x);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (column + i < out.width) to[i] = x[i];
        }
      }
    };
    char* row = out.at(step, token, rank);
    out.is_wide ? store_as(reinterpret_cast<float*>(row) + column)
                : store_as(reinterpret_cast<Narrow<T>*>(row) + column);
  }

  const SweepParams& p_;
  SweepMemory<T>& shared_;
  const Work& work_ = shared_.work;
};

}  // namespace mamba3::portable
