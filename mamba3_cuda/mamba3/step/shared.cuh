// The block's shared memory: copying the small inputs into it, and reading them there.
#pragma once

#include <cstddef>

#include "mamba3/step/place.cuh"

namespace mamba3::step {

extern __shared__ __align__(kVectorBytes) char shared[];

__device__ __forceinline__ Sums& sums() { return *reinterpret_cast<Sums*>(shared); }

static_assert(offsetof(Sums, second_panel) == 0 && sizeof(Sums::second_panel) / 2 >= 256 * sizeof(float),
              "Layout lands the previous v and the phase in its two halves");

constexpr unsigned kCopyLanes = 8;  // that share a copy; not measured

// All have landed after ptx::wait_for_copies and a barrier.
template <class GetSlot>
__device__ __forceinline__ void start_copies(const Program& p, const Copies& copies, const Head& at, const Round& round,
                                             GetSlot get_slot) {
  constexpr unsigned kRun = 4;
  const unsigned begin = round.first ? copies.token_begin : 0, end = round.first ? copies.token_end : copies.count;
  const unsigned thread = ptx::opaque(threadIdx.x), lane = thread % kCopyLanes;
#pragma unroll 1
  for (unsigned index = begin + thread / kCopyLanes; index < end; index += block_threads(p) / kCopyLanes) {
    const Copy copy = copies.all[index];
    const char* start =
        copy.data + (copy.by_group ? at.group : at.head) * copy.head_stride + round.first * copy.token_stride;
    const unsigned count = p.is_packed && copy.spans_draft ? p.tokens : copy.count;
    Slot row{p.input_row(at.batch)};
    if (copy.by_slot) {
      row = get_slot();
      if (!row) continue;
    }
    start += row.index * copy.sequence_stride;
    const auto each_row = [&](unsigned pieces_at_once, auto move) {
      unsigned landing = copy.to, tokens = copy.to_token_stride ? round.count : 1;
#pragma unroll 1
      do {
#pragma unroll 1
        for (unsigned piece = lane; piece < count; piece += pieces_at_once * kCopyLanes) {
          const char* from = start + piece * copy.piece_stride;
          char* to = shared + landing + piece * copy.piece_bytes;
          unsigned rows = copy.rows;
#pragma unroll 1
          do {
            move(to, from, count - piece);
            from += copy.row_stride, to += p.rank_bytes;
          } while (--rows);
        }
        start += copy.token_stride, landing += copy.to_token_stride;
      } while (--tokens);
    };
    if (copy.piece_bytes == kVectorBytes) {
      each_row(kRun, [](char* to, const char* from, unsigned remaining) {
#pragma unroll
        for (unsigned i = 0; i < kRun * kCopyLanes; i += kCopyLanes) {
          if (i < remaining) ptx::copy_async<kVectorBytes>(to + i * kVectorBytes, from + i * kVectorBytes);
        }
      });
    } else {
      each_row(1, [&](void* to, const void* from, unsigned) {
        if (copy.piece_bytes == 4) return ptx::copy_async<4>(to, from);
        // No asynchronous copy is this small.
        *static_cast<uint16_t*>(to) = *static_cast<const uint16_t*>(from);
      });
    }
  }
}

// An element of an input in shared memory, which is float32 or T. `record` is its rank times Program::rank_bytes.
template <class T>
class Landed {
 public:
  // `token` counts within the round.
  __device__ __forceinline__ Landed(const Program& p, Input input, unsigned index, unsigned token = 0)
      : bytes_(input == kPhase        ? 4
               : has_call_type(input) ? sizeof(T)
                                      : p.landings[input].element_bytes),
        is_optional_((input >= kQBias && input <= kNormWeight) || input == kD),
        is_permuted_(is_optional_ && p.fills_warps && std::is_same_v<T, bf16>),
        selector_(p.selectors[input] >> index % 2 * 16),
        at_(shared + p.landings[input].offset + token * p.landings[input].token_bytes +
            (is_permuted_ ? index * bytes_ & ~3u : index * bytes_)) {}

  // The ring's usual instances read an optional input without a branch, for which `absent` is 0 or 1 and `further` is
  // even. Beside the plain step's state, that would spill.
  __device__ __forceinline__ float get(unsigned record = 0, float absent = 0.f, int further = 0) const {
    if (is_permuted_) {
      const uint32_t word = *reinterpret_cast<const uint32_t*>(at_ + record + further * bytes_);
      return __uint_as_float(ptx::permute_bytes(word, __float_as_uint(absent), selector_));
    }
    if (is_optional_ && bytes_ == 0) return absent;
    if (is_wide()) return reinterpret_cast<const float*>(at_ + record)[further];
    return static_cast<float>(reinterpret_cast<const T*>(at_ + record)[further]);
  }

  __device__ __forceinline__ void set(unsigned record, float value) const { put(at_ + record, value); }

  // Stores in the input's dtype, anywhere.
  __device__ __forceinline__ void put(void* to, float value) const {
    if (is_wide()) {
      *static_cast<float*>(to) = value;
    } else {
      *static_cast<T*>(to) = static_cast<T>(value);
    }
  }

  // If they are known to be of type T.
  __device__ __forceinline__ T* elements(unsigned record) const { return reinterpret_cast<T*>(at_ + record); }

  __device__ __forceinline__ unsigned bytes() const { return bytes_; }

 private:
  __device__ __forceinline__ bool is_wide() const { return sizeof(T) == 4 || bytes_ == 4; }

  const unsigned bytes_;
  const bool is_optional_, is_permuted_;
  const uint32_t selector_;
  char* const at_;
};

__device__ __forceinline__ bool is_given(const Program& p, Input input) { return p.landings[input].element_bytes != 0; }

}  // namespace mamba3::step
