// Where the four warps of a panel leave the gradients of q, k and their biases.
#pragma once

#include "mamba3/fragments/gradient_work.cuh"

namespace mamba3::fragments {

template <class T, int R>
class PanelOutputs {
 public:
  __device__ __forceinline__ PanelOutputs(const BackwardContext& p, int panel, const Place& at)
      : p_(p), at_(at), panel_(panel) {}

  // Of the 4 R sums that four lanes share, by side, rank and half, each has R. Only this thread adds to them, so the
  // order is fixed.
  template <bool kAdds>
  __device__ __forceinline__ void write_bias_sums(const GradientWork& work, int step, const float* sums) const {
    if (!p_.buffers.bias_sums) return;
    constexpr int kWidth = R < 4 ? R : 4;
    struct alignas(4 * kWidth) Vector {
      float x[kWidth];
    };
    float* to = work.bias_sums[step] + (kThreads * panel_ + at_.thread) * R;
#pragma unroll
    for (int i = 0; i < R; i += kWidth) {
      if constexpr (kAdds) {
        ptx::add_global<kWidth>(to + i, sums + i);
      } else {
        Vector vector;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) vector.x[j] = sums[i + j];
        *reinterpret_cast<Vector*>(to + i) = vector;
      }
    }
  }

  // dq' and dk', after the tile's last head.
  __device__ __forceinline__ void write_keys(const GradientWork& work, Accumulator (&sums)[2]) const {
    const Shape& shape = p_.shape;
    if (p_.buffers.carried_keys && carry(work, sums)) return;
    const int chunk = work.part / p_.schedule.layers;
    const int64_t token = work.row * shape.seqlen + work.token;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Rows& gradient = side == kQuerySide ? p_.gradients.q : p_.gradients.k;
      if (p_.buffers.key_sums) {
        const int64_t plane = 2 * (chunk * slices(shape) + work.slice) + side, pitch = padded_columns(shape);
        write_side(sums[side], p_.buffers.key_sums + (plane * shape.batch * shape.seqlen + token) * shape.rank * pitch,
                   pitch, work);
      } else if (gradient) {
        const int group = p_.schedule.carries_keys ? 0 : chunk, pitch = shape.groups * shape.d_state;
        write_side(sums[side], static_cast<T*>(gradient.data) + token * shape.rank * pitch + group * shape.d_state,
                   pitch, work);
      }
    }
  }

  __device__ __forceinline__ void clear_bias_sums(const GradientWork& work) const {
    const float zeros[R] = {};
#pragma unroll 1
    for (int step = 0; step < work.heads; ++step) write_bias_sums<false>(work, step, zeros);
  }

  __device__ __forceinline__ bool has_pair() const { return 2 * angle() < p_.shape.d_state; }
  __device__ __forceinline__ int column(int half) const { return column_of(p_.shape, p_.options, angle(), half); }

 private:
  using C = Columns<R>;

  __device__ __forceinline__ int angle() const { return angle_of(panel_, at_.thread); }

  // Adds the sums of earlier rounds. Returns true if a later round takes them on.
  __device__ __forceinline__ bool carry(const GradientWork& work, Accumulator (&sums)[2]) const {
    constexpr int kVectors = sizeof(sums) / sizeof(float4);
    float4* carried = reinterpret_cast<float4*>(p_.buffers.carried_keys) +
                      (work.tile * panels(p_.shape) + panel_) * kVectors * kThreads + at_.thread;
    const auto sums_at = [&](int i) { return &sums[i / 8][i % 8 * 4]; };
    if (p_.first_chunk > 0) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float4 earlier = carried[i * kThreads];
        float* x = sums_at(i);
        x[0] += earlier.x, x[1] += earlier.y, x[2] += earlier.z, x[3] += earlier.w;
      }
    }
    if (p_.first_chunk + 1 == p_.schedule.chunks) return false;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      carried[i * kThreads] = {sums_at(i)[0], sums_at(i)[1], sums_at(i)[2], sums_at(i)[3]};
    return true;
  }

  // `first` is the row of the tile's first token and rank, and the others follow at `pitch`.
  template <class Stored>
  __device__ __forceinline__ void write_side(const Accumulator& sums, Stored* first, int pitch,
                                             const GradientWork& work) const {
    const int ranks = p_.shape.rank, first_token = 2 * ptx::opaque(at_.c);
    const int remaining = has_pair() ? work.remaining - first_token : 0, half_apart = column(1) - column(0);
    pitch = ptx::opaque(pitch);
    Stored* to = first + first_token * ranks * pitch + column(0);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int token = token_of(C::own(i), 0);
      ptx::store_global_if(token < remaining && (R <= 2 || C::rank(i) < ranks),
                           to + ((token * ranks + C::rank(i)) * pitch + C::half(i) * half_apart), Stored(sums[i]));
    }
  }

  const BackwardContext& p_;
  const Place& at_;
  const int panel_;
};

}  // namespace mamba3::fragments
