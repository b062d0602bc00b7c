// Where a thread of the step kernel stands, and the precision in which it works.
#pragma once

#include "common/numeric.cuh"
#include "common/ptx_sm80.cuh"
#include "mamba3/step/program.h"

namespace mamba3::step {

static_assert(kTileRows == 16, "the rows of an mma");
static_assert(kGroupRanks == 4 && kMaxRound == 4, "a member of a quad stands for a rank, and for a token of a round");

// For so many blocks of 128 threads on an SM. They are handed out in eights.
constexpr int registers_for(int blocks) { return ptx::kRegistersPerSm / (128 * blocks) / 8 * 8; }

// Unsigned, because a signed index makes every product with a 64-bit stride longer.
struct Head {
  unsigned batch, head, group;
};

struct Place : Head {
  unsigned thread;
  unsigned panel, warp;   // the warp counts within its panel
  unsigned quad, member;  // lane / 4 and lane % 4, by which mma lays out its fragments
  unsigned row;           // the first of the thread's two channels; the other is 8 further on

  // Made afresh for each round. Otherwise the compiler keeps every address across the loop, and spills the state.
  __device__ __forceinline__ Place(const Geometry& geometry, const Head& of, unsigned pass)
      : Head{ptx::opaque(of.batch), ptx::opaque(of.head), of.group},
        thread(ptx::opaque(threadIdx.x)),
        panel(geometry.panels > 1 && thread / 32 >= geometry.panel_warps),
        warp(thread / 32 - panel * geometry.panel_warps),
        quad(thread % 32 / 4),
        member(thread % 4),
        row((pass * geometry.panel_warps + warp) * kTileRows + quad) {}

  // One of its two channels, or the last if P has no such channel. For a warp that has rows.
  __device__ __forceinline__ unsigned row_within(const Program& p, unsigned half) const {
    return p.fills_tiles ? row + 8 * half : min(row + 8 * half, p.headdim - 1);
  }
};

__device__ __forceinline__ unsigned block_threads(const Program& p) {
  return p.fills_warps ? p.geometry.threads() : blockDim.x;
}

__device__ __forceinline__ bool warp_has_rows(const Program& p, const Place& at) {
  return p.fills_warps || at.row - at.quad < p.headdim;
}

// A row of the pool, or nowhere.
struct Slot {
  static constexpr unsigned kNowhere = ~0u;
  unsigned index = kNowhere;

  __device__ __forceinline__ explicit operator bool() const { return index != kNowhere; }
};

__device__ __forceinline__ Slot slot_at(const Program& p, int64_t row) {
  return {static_cast<uint64_t>(row) < p.rows ? static_cast<unsigned>(row) : Slot::kNowhere};
}

// The row that a sequence reads, or its position, on its way from memory: only `get` waits for it.
class Source {
 public:
  // A hint does without the high word.
  __device__ __forceinline__ Source(const Slots& all, unsigned batch, bool is_hint = false) {
    // threadIdx.y is 0. A value that is known to be uniform would move to a uniform register, and be waited for, at
    // once.
    const char* const from = all.data + batch * all.stride + threadIdx.y;
    low_ = ptx::load_global_if<uint32_t>(all.data, from);
    high_ = is_hint ? 0 : ptx::load_global_if<uint32_t>(all.has_high_word, from + 4);
  }

  __device__ __forceinline__ Slot get(const Slots& all, unsigned batch) const {
    const unsigned low = ptx::opaque(low_);
    return {!all.data ? batch : high_ == 0 && low < all.limit ? low : Slot::kNowhere};
  }

 private:
  unsigned low_, high_;
};

// Up to four tokens that are prepared together. What belongs to one of them is held by that member of each quad.
struct Round {
  unsigned first, count;

  __device__ __forceinline__ Round(const Program& p, unsigned token)
      : first(token), count(min(p.round, p.tokens - token)) {}

  // Members past the last token repeat it.
  __device__ __forceinline__ unsigned index_of(const Place& at) const { return min(at.member, count - 1); }
  __device__ __forceinline__ unsigned end() const { return first + count; }
};

// What the holder of a round's token has.
template <class Value>
__device__ __forceinline__ Value of_token(const Program& p, Value own, unsigned index) {
  return p.round > 1 ? __shfl_sync(kAllLanes, own, index, kMaxRound) : own;
}

// 16-bit inputs get one TF32 product. Float32 inputs get three, on operands split in two.
template <class T>
constexpr bool kSplit = std::is_same_v<T, float>;

// For the phase and the decay, whose errors add up over the tokens.
template <class T>
using Precise = std::conditional_t<kSplit<T>, double, float>;

// The tensor cores would truncate, which is biased.
template <class T>
__device__ __forceinline__ float to_operand(float x) {
  return kSplit<T> ? x : ptx::round_to_tf32(x);
}

template <class T>
__device__ __forceinline__ void multiply_add(float (&sum)[4], const float (&a)[4], float2 b) {
  if constexpr (kSplit<T>) {
    const auto rest = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000u); };
    ptx::mma_tf32(sum, {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])}, b);
    ptx::mma_tf32(sum, a, {rest(b.x), rest(b.y)});
  }
  ptx::mma_tf32(sum, a, b);
}

}  // namespace mamba3::step
