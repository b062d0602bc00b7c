// A token's Q as an operand of the ring's products: with the State, and with the keys of the entries.
//
// A product wants two rows of its left operand in alternate registers, and memory gives four words of one row. So those
// pass for two rows and are multiplied twice, which costs less than moving them. One product is right in the upper row,
// and the other in the lower.
#pragma once

#include "mamba3/step/tile.cuh"

namespace mamba3::step {

// Beside 16-bit inputs Q is rounded to their type, as the keys are, and the two middle words of each vector swap
// places.
template <class T>
__device__ __forceinline__ T* narrow_queries_of(const Program& p, unsigned token, unsigned record) {
  return reinterpret_cast<T*>(shared + p.keys + record) +
         token * narrow_columns(p.geometry.panels * kTileColumns, p.token_columns);
}

// A state of the inputs' own 16 bits is multiplied as it is stored. Any other goes through TF32.
template <class T, class Stored>
constexpr bool kStaysNarrow = sizeof(T) == 2 && std::is_same_v<T, Stored>;

template <class T, class Stored>
__device__ __forceinline__ void put_query(const Program& p, unsigned token, unsigned record, unsigned column, float q) {
  if constexpr (!kStaysNarrow<T, Stored>) queries_of(p, token, record)[column] = to_operand<T>(q);
  if constexpr (sizeof(T) == 2) {
    narrow_queries_of<T>(p, token, record)[(column & ~6u) | (column & 2) << 1 | (column & 4) >> 1] = static_cast<T>(q);
  }
}

// Each quad gives the query of one record, and a warp covers its panel.
template <class T>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Program& p, const Place& at, unsigned token, unsigned record)
      : p_(p), at_(at), token_(token), record_(record), first_(at.panel * kTileColumns + at.member * kVector) {}

  // h Q, as Tile::read_out lays it out. The tile is as it was fetched.
  template <class Stored>
  __device__ __forceinline__ void read_out(Tile<T, Stored> tile, float (&y)[4]) const {
    if constexpr (kStaysNarrow<T, Stored>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float upper[4] = {}, lower[4] = {};
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const uint4 q = vector(i), h = tile.fetched_vector(half, i);
          multiply(upper, h, q.x, q.y);
          multiply(lower, h, q.z, q.w);
        }
        y[2 * half] = upper[0] + lower[2], y[2 * half + 1] = upper[1] + lower[3];
      }
    } else {
      tile.widen();
      tile.read_out(p_, at_, y, token_, record_);
    }
  }

  // Each quad also gives a key. A thread gets its own query times the keys of quads 2 `member` and the next.
  __device__ __forceinline__ float2 score(const T* key) const {
    float upper[4] = {}, lower[4] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 q = vector(i), k = key_vector(key, first_ + i * 4 * kVector);
      multiply(upper, q, k.x, sizeof(T) == 2 ? k.y : k.z);
      multiply(lower, q, sizeof(T) == 2 ? k.z : k.y, k.w);
    }
    return {to_operand<T>(upper[0] + lower[2]), to_operand<T>(upper[1] + lower[3])};
  }

 private:
  static constexpr int kVector = kVectorBytes / sizeof(T), kVectors = kTileColumns / (4 * kVector);

  __device__ __forceinline__ uint4 vector(int i) const {
    const void* const all = sizeof(T) == 2 ? static_cast<const void*>(narrow_queries_of<T>(p_, token_, record_))
                                           : queries_of(p_, token_, record_);
    return *reinterpret_cast<const uint4*>(static_cast<const T*>(all) + first_ + i * 4 * kVector);
  }

  // With zeros from N on, which is even.
  __device__ __forceinline__ uint4 key_vector(const T* key, unsigned column) const {
    const auto has = [&](unsigned word) { return p_.fills_tiles || column + word * kVector / 4 < p_.d_state; };
    const uint4 k = has(0) ? *reinterpret_cast<const uint4*>(key + column) : uint4{};
    return {k.x, has(1) ? k.y : 0, has(2) ? k.z : 0, has(3) ? k.w : 0};
  }

  static __device__ __forceinline__ void multiply(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
    if constexpr (sizeof(T) == 2) {
      ptx::multiply_warp<std::is_same_v<T, bf16>>(sum, {a.x, a.y, a.z, a.w}, b0, b1);
    } else {
      const float4 wide = __builtin_bit_cast(float4, a);
      multiply_add<T>(sum, {wide.x, wide.y, wide.z, wide.w}, {__uint_as_float(b0), __uint_as_float(b1)});
    }
  }

  const Program& p_;
  const Place& at_;
  const unsigned token_, record_, first_;
};

}  // namespace mamba3::step
