// Finding a block's tokens among packed drafts, and what it does in place of a step when it has none to take.
#pragma once

#include <cmath>

#include "mamba3/step/place.cuh"

namespace mamba3::step {

// `token` counts from the sequence's first.
template <class T>
__device__ __forceinline__ void fill_token(const Program& p, unsigned row, unsigned token, unsigned head, float value) {
#pragma unroll 1
  for (unsigned rank = 0; rank < (p.options.keep_ranks ? p.rank : 1); ++rank) {
#pragma unroll 1
    for (unsigned channel = threadIdx.x; channel < p.headdim; channel += blockDim.x) {
      *p.y.at<T>(row, token, rank, head, channel) = static_cast<T>(value);
    }
  }
}

// Zeros for padding, and NaN for a sequence that cannot be served, of which the host cannot be told.
template <class T>
__device__ __forceinline__ void fill_output(const Program& p, const Head& at, float value) {
#pragma unroll 1
  for (unsigned token = 0; token < p.tokens; ++token) fill_token<T>(p, p.input_row(at.batch), token, at.head, value);
}

__device__ __forceinline__ void copy_state(const Program& p, unsigned head, Slot from, Slot to) {
  if (!from || !to || from.index == to.index) return;
  const auto copy = [&](const auto& part, unsigned length, auto... index) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x) {
      write(read_or(0.f, part, from.index, index..., i), part, to.index, index..., i);
    }
  };
  copy(p.pool.angle, p.angles, head);
  copy(p.pool.v, p.headdim, head);
#pragma unroll 1
  for (unsigned rank = 0; rank < p.rank; ++rank) copy(p.pool.k, p.d_state, rank, head);
#pragma unroll 1
  for (unsigned row = 0; row < p.headdim; ++row) copy(p.pool.ssm, p.d_state, head, row);
}

// Narrows `p` to the block's sequence. Returns false, with the block's work done, if that is empty or too long.
template <class T>
__device__ __forceinline__ bool find_packed_sequence(Program& p, const Head& at) {
  const auto bound = [&](unsigned index) {
    return static_cast<unsigned>(min(max(load_index(p.bounds, index), int64_t{0}), int64_t{p.packed_tokens}));
  };
  const unsigned start = bound(at.batch), end = bound(at.batch + 1), first = bound(0), last = bound(p.sequences);
  // The sequences share out the tokens that lie outside all of them.
#pragma unroll 1
  for (unsigned i = at.batch; i < first + (p.packed_tokens - last); i += p.sequences) {
    fill_token<T>(p, i < first ? i : last + (i - first), 0, at.head, 0.f);
  }
  const unsigned longest = p.tokens;
  p.first_token = start, p.tokens = max(start, end) - start;
  if (p.tokens > 0 && p.tokens <= longest) return true;

  const Slot source = Source(p.slots, at.batch).get(p.slots, at.batch);
  fill_output<T>(p, at, source ? NAN : 0.f);
  if (p.tokens == 0 && p.out_slots && !p.stores_every_token) {
    copy_state(p, at.head, source, slot_at(p, load_index(p.out_slots, at.batch)));
  }
  return false;
}

}  // namespace mamba3::step
