// The side of a step that runs along P: values in, and skip, norm, gate and down-projection out. A thread owns the two
// rows of its tile at rank `member` of each group, which is where both products want them, so nothing is exchanged.
#pragma once

#include "mamba3/algebra.cuh"
#include "mamba3/step/shared.cuh"

namespace mamba3::step {

struct Pass {
  unsigned index;
  bool is_dry;  // only sums the squares for the norm
};

// Rows past P and ranks past R read the last one, and nothing comes of them.
template <class T>
class Channels {
 public:
  __device__ __forceinline__ Channels(const Program& program, const Place& place) : p_(program), at_(place) {}

  // Moves on to a token, and takes what the next one's copies will overwrite.
  __device__ __forceinline__ void take(unsigned token, float weight, float previous_weight) {
    token_ = token;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weighted_[2 + half] = previous_weight * (token ? v_[half] : Landed<T>(p_, kPreviousV)[row(half)]);
      v_[half] = Landed<T>(p_, kV)[row(half)];
      z_[half] = Landed<T>(p_, kZ)[row(half)];
      weighted_[half] = weight * v_[half];
    }
  }

  __device__ __forceinline__ unsigned nearest(unsigned rank) const { return min(rank, p_.rank - 1); }

  // The left operand of the update.
  __device__ __forceinline__ void spread(float (&values)[4], unsigned rank) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = projection(kMimoV, rank, half) * (rank < p_.rank);
      values[half] = to_operand<T>(weighted_[half] * share);
      values[2 + half] = to_operand<T>(weighted_[2 + half] * share);
    }
  }

  __device__ __forceinline__ void store_values(const Slot& slot) const {
    if (at_.member < 2 && writes(at_.member)) {
      store<T>(at_.member ? v_[1] : v_[0], p_.pool.v, slot.index, at_.head, at_.row + 8 * at_.member);
    }
  }

  // From h Q, as Tile::read_out leaves it, to y.
  __device__ __forceinline__ void finish(float (&raw)[4], const Pass& pass) const {
    if (p_.geometry.panels > 1) add_second_panel(raw);
    float total[2] = {};
#pragma unroll 1
    for (unsigned group = 0; group < p_.geometry.rank_groups; ++group) {
      const unsigned rank = group * kGroupRanks + at_.member;
      float y[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float skip = Landed<T>(p_, kD)[p_.skip_per_channel ? row(half) : 0] * v_[half];
        y[half] = fmaf(skip, projection(kMimoV, rank, half), group ? raw[2 * half + 1] : raw[2 * half]);
      }
      if (Landed<T>(p_, kNormWeight)) normalise(y, rank, pass);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float gate = z_[half] * projection(kMimoZ, rank, half), share = projection(kMimoO, rank, half);
        const float gated = y[half] * (gate * sigmoid(gate));
        if (Landed<T>(p_, kZ)) y[half] = gated;
        if (rank < p_.rank) total[half] = fmaf(y[half], share, total[half]);
      }
      if (p_.options.keep_ranks && rank < p_.rank && !pass.is_dry) store_y(y[0], rank, 0), store_y(y[1], rank, 1);
    }
    if (p_.options.keep_ranks || pass.is_dry) return;
    const unsigned half = at_.member % 2;
    float sum = (half ? total[1] : total[0]) + __shfl_xor_sync(kAllLanes, half ? total[0] : total[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (at_.member < 2) store_y(sum, 0, half);
  }

 private:
  __device__ __forceinline__ unsigned row(int half) const { return min(at_.row + 8 * half, p_.headdim - 1); }

  __device__ __forceinline__ bool writes(unsigned half) const {
    return at_.row + 8 * half < p_.headdim && at_.panel == 0;
  }

  __device__ __forceinline__ float projection(Input input, unsigned rank, int half) const {
    return Landed<T>(p_, input).get_or(1.f, nearest(rank) * p_.channel_pitch + row(half));
  }

  // Only the first panel's warps are left with the sum.
  __device__ __forceinline__ void add_second_panel(float (&raw)[4]) const {
    auto& exchange = sums().second_panel[at_.warp];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at_.panel == 1) exchange[i][at_.thread % 32] = raw[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) raw[i] += exchange[i][at_.thread % 32];
  }

  __device__ __forceinline__ void normalise(float (&y)[2], unsigned rank, const Pass& pass) const {
    float& head_squares = sums().head_squares[token_][rank];
    float squares = 0.f;
    if (pass.is_dry || p_.geometry.passes == 1) {
      float own = (writes(0) ? y[0] * y[0] : 0.f) + (writes(1) ? y[1] * y[1] : 0.f);
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) own += __shfl_xor_sync(kAllLanes, own, lanes);
      float* warp_squares = sums().warp_squares[rank];
      if (at_.quad == 0 && at_.panel == 0) warp_squares[at_.warp] = own;
      __syncthreads();
#pragma unroll 1
      for (unsigned warp = 0; warp < p_.geometry.panel_warps; warp += 4) {
        const float4 four = *reinterpret_cast<const float4*>(warp_squares + warp);
        squares += (four.x + four.y) + (four.z + four.w);
      }
      if (pass.is_dry && at_.thread < kGroupRanks) head_squares = pass.index ? head_squares + squares : squares;
    } else {
      squares = head_squares;
    }
    const float scale = rsqrtf(__fdividef(squares, p_.headdim) + p_.options.norm_eps);
#pragma unroll
    for (int half = 0; half < 2; ++half) y[half] *= scale * Landed<T>(p_, kNormWeight)[row(half)];
  }

  __device__ __forceinline__ void store_y(float y, unsigned rank, unsigned half) const {
    if (writes(half)) *p_.y.at<T>(at_.batch, token_, rank, at_.head, at_.row + 8 * half) = static_cast<T>(y);
  }

  const Program& p_;
  const Place& at_;
  unsigned token_;
  float v_[2], z_[2], weighted_[4];
};

}  // namespace mamba3::step
