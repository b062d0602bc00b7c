// A warp's 16 x 128 tile of the state, in float32 registers laid out as mma's accumulators.
//
// A thread has rows `quad` and `quad` + 8. The order of the columns is free, so it is the one in which a thread's share
// is whole 16-byte vectors of the pool: the four members of a quad take turns along the row.
#pragma once

#include "mamba3/step/rounding.cuh"
#include "mamba3/step/shared.cuh"

namespace mamba3::step {

// Where a column's keys are in a record. Beside a float32 state, bits 2 and 3 swap to avoid bank conflicts.
template <class Stored>
constexpr unsigned key_position(unsigned column) {
  return sizeof(Stored) == 2 ? column : (column & ~12u) | (column & 4) << 1 | (column & 8) >> 1;
}

// A token's operands. `token` counts within the round.
__device__ __forceinline__ float2* keys_of(const Program& p, unsigned token, unsigned record) {
  return reinterpret_cast<float2*>(shared + p.keys + record) + token * p.token_columns;
}

__device__ __forceinline__ float* queries_of(const Program& p, unsigned token, unsigned record) {
  return reinterpret_cast<float*>(shared + p.queries + record) + token * p.token_columns;
}

// With fewer columns, Place::panel counts tiles of that width.
template <class T, class Stored, int kColumns = kTileColumns>
class Tile {
 public:
  // Does not wait for memory. Call `widen` before the first use.
  __device__ __forceinline__ void fetch(const Program& p, const Place& at, Slot slot) {
    Stored* const start = p.pool.ssm.at<Stored>(slot.index, at.head, at.row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(p, at, start, half);
      Words words = {};
      if (p.ssm_has_vectors) {
        row.for_each_vector([&](int word, const Stored* from) { ptx::load_vector(words.all + word, from); });
      } else {
        Elements elements = {};
        row.for_each_element([&](int i, const Stored* from) { elements.all[i] = *from; });
        words = __builtin_bit_cast(Words, elements);
      }
#pragma unroll
      for (int word = 0; word < kWords; ++word) h_[half * kRow + word * kPerWord] = __uint_as_float(words.all[word]);
    }
  }

  // The thread's i-th vector of a row, before `widen`.
  __device__ __forceinline__ uint4 fetched_vector(int half, int i) const {
    const auto word = [&](int j) { return __float_as_uint(h_[half * kRow + i * kVector + j * kPerWord]); };
    return {word(0), word(1), word(2), word(3)};
  }

  __device__ __forceinline__ void widen() {
    if constexpr (kPerWord == 2) {
#pragma unroll
      for (int i = 0; i < kElements; i += 2) {
        const float2 pair = unpack<Stored>(__float_as_uint(h_[i]));
        h_[i] = pair.x, h_[i + 1] = pair.y;
      }
    }
  }

  // h = decay h + values keys', with a token's operands.
  __device__ __forceinline__ void update(const Program& p, const Place& at, float decay, const float (&values)[4],
                                         unsigned token, unsigned record) {
    const float2* keys =
        keys_of(p, token, record) + at.panel * kTileColumns + key_position<Stored>(at.quad / 2 * kVector + at.quad % 2);
#pragma unroll
    for (int i = 0; i < kRow; i += 2) update_two(i, i + 1, decay, values, keys[key_position<Stored>(column_of(i))]);
  }

  // The same with two rows of keys as a ring has them. A quad reads whole vectors of them, whose padding reaches only
  // columns that are never stored.
  __device__ __forceinline__ void update(const Program& p, const Place& at, float decay, const float (&values)[4],
                                         const T* first_keys, const T* second_keys) {
#pragma unroll
    for (int i = 0; i < kRow; i += 2 * kVector) {
      const unsigned column = at.panel * kColumns + column_of(i) + (at.quad % 2 * 4 + at.quad / 2) * kVector;
      Keys first = {}, second = {};
      if (p.fills_tiles || column < p.d_state) {
        first = *reinterpret_cast<const Keys*>(first_keys + column);
        second = *reinterpret_cast<const Keys*>(second_keys + column);
      }
#pragma unroll
      for (int j = 0; j < kVector; ++j) update_two(i + j, i + kVector + j, decay, values, {first[j], second[j]});
    }
  }

  // y[2 half + i] is the thread's row `half` times the queries that quad 2 `member` + i gives.
  __device__ __forceinline__ void read_out(const Program& p, const Place& at, float (&y)[4], unsigned token,
                                           unsigned record) const {
    multiply(y, queries_of(p, token, record) + first_column(at),
             [&](int i) { return float4{h_[i], h_[kRow + i], h_[i + 1], h_[kRow + i + 1]}; });
  }

  // What `read_out` would give for a tile whose upper row is a token's key and whose lower row is the key before it.
  static __device__ __forceinline__ void score(const Program& p, const Place& at, float (&y)[4], unsigned key_token,
                                               unsigned query_token) {
    const float2* keys = keys_of(p, key_token, 0) + key_position<Stored>(first_column(at));
    const float* queries = queries_of(p, query_token, 0) + first_column(at);
    multiply(y, queries,
             [&](int i) { return *reinterpret_cast<const float4*>(keys + key_position<Stored>(column_of(i))); });
  }

  // `token` is the last that the state has taken in, counted within the call.
  __device__ __forceinline__ void store(const Program& p, const Place& at, Slot slot, unsigned token) const {
    Stored* const start = p.pool.ssm.at<Stored>(slot.index, at.head, at.row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(p, at, start, half);
      const Words words = narrow(p, at, p.seed_per_sequence ? token : slot.index, half);
      if (p.ssm_has_vectors) {
        row.for_each_vector([&](int word, Stored* to) { ptx::store_vector(to, words.all + word); });
      } else {
        const Elements elements = __builtin_bit_cast(Elements, words);
        row.for_each_element([&](int i, Stored* to) { *to = elements.all[i]; });
      }
    }
  }

 private:
  static constexpr int kRow = kColumns / 4, kElements = 2 * kRow;  // of a thread
  static constexpr int kPerWord = 4 / sizeof(Stored), kWords = kRow / kPerWord;
  static constexpr int kVector = kVectorBytes / sizeof(Stored);

  struct alignas(kVectorBytes) Words {
    uint32_t all[kWords];
  };
  struct alignas(kVectorBytes) Elements {
    Stored all[kRow];
  };

  // Of the columns of one vector.
  struct alignas(sizeof(T) * kVector < kVectorBytes ? sizeof(T) * kVector : kVectorBytes) Keys {
    uint32_t words[kVector * sizeof(T) / 4];

    __device__ __forceinline__ float operator[](int i) const {
      if constexpr (sizeof(T) == 4) {
        return __uint_as_float(words[i]);
      } else {
        return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
      }
    }
  };

  // Of two elements in each row, whose keys quad 2 `member` and the next give. The sum is not left to mma, whose
  // truncation would build up over a long memory.
  __device__ __forceinline__ void update_two(int even, int odd, float decay, const float (&values)[4], float2 keys) {
    float product[4] = {};
    multiply_add<T>(product, values, keys);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float& h = h_[j / 2 * kRow + (j % 2 ? odd : even)];
      h = fmaf(h, decay, product[j]);
    }
  }

  static __device__ __forceinline__ unsigned first_column(const Place& at) {
    return at.panel * kColumns + at.member * kVector;
  }

  // Of a thread's i-th element in a row, counted from its first.
  static constexpr int column_of(unsigned i) { return i / kVector * 4 * kVector + i % kVector; }

  // `two_columns(i)` gives the upper and the lower row at the thread's i-th column, and then at the next.
  template <class Columns>
  static __device__ __forceinline__ void multiply(float (&y)[4], const float* queries, Columns two_columns) {
    float chains[2][4] = {};
#pragma unroll
    for (int i = 0; i < kRow; i += 4) {
      const float4 q = *reinterpret_cast<const float4*>(queries + column_of(i));
      const float4 left = two_columns(i), right = two_columns(i + 2);
      multiply_add<T>(chains[0], {left.x, left.y, left.z, left.w}, {q.x, q.y});
      multiply_add<T>(chains[1], {right.x, right.y, right.z, right.w}, {q.z, q.w});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] = chains[0][i] + chains[1][i];
  }

  // A thread's share of a row in the pool.
  struct Row {
    Stored* start;
    int64_t stride;
    int first, remaining;  // columns before its first element, and from there on
    bool exists;

    __device__ __forceinline__ Row(const Program& p, const Place& at, Stored* upper, int half)
        : start(upper + 8 * half * p.pool.ssm.stride[2]),
          stride(p.pool.ssm.stride[3]),
          first(first_column(at)),
          remaining(p.fills_tiles ? kColumns : p.d_state - first),
          exists(p.fills_tiles ? warp_has_rows(p, at) : at.row + 8 * half < p.headdim) {}

    template <class Visit>
    __device__ __forceinline__ void for_each_vector(Visit visit) const {
      if (!exists) return;
#pragma unroll
      for (int i = 0; i < kRow; i += kVector) {
        if (column_of(i) < remaining) visit(i / kPerWord, start + first + column_of(i));
      }
    }

    // For any strides. It goes through local memory, which keeps the code of this rare case short.
    template <class Visit>
    __device__ __forceinline__ void for_each_element(Visit visit) const {
#pragma unroll 1
      for (int i = 0; exists && i < kRow && column_of(i) < remaining; ++i)
        visit(i, start + (first + column_of(i)) * stride);
    }
  };

  __device__ __forceinline__ Words narrow(const Program& p, const Place& at, unsigned stream, int half) const {
    Words words;
    const auto each_word = [&](auto convert) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) words.all[word] = convert(h_ + half * kRow + word * kPerWord, word);
    };
    if constexpr (kPerWord == 1) {
      each_word([](const float* x, int) { return __float_as_uint(*x); });
    } else if (p.seed) {
      const Noise noise(load_index(p.seed, at.batch), stream, at.head, at.row + 8 * half, first_column(at));
      each_word([&](const float* x, int word) { return pack_stochastically<Stored>(x[0], x[1], noise(word)); });
    } else {
      each_word([](const float* x, int) { return pack<Stored>(x[0], x[1]); });
    }
    return words;
  }

  float h_[kElements];
};

}  // namespace mamba3::step
