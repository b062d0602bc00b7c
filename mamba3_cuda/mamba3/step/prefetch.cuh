// Hints that call the pool into L2 before the step reads it. None of them changes a result.
#pragma once

#include "mamba3/step/shared.cuh"

namespace mamba3::step {

template <class Stored>
__device__ __forceinline__ void prefetch_head(const Program& p, Slot slot, unsigned head) {
  if (slot) ptx::prefetch_to_l2(p.pool.ssm.at<Stored>(slot.index, head), p.prefetch_bytes);
}

// For the time in which a block waits for the grid before. That grid may yet change the slot, which would only waste
// the hint. The slot is read past L1, so that the real read cannot find it there.
template <class Stored>
__device__ __forceinline__ void prefetch_own_head(const Program& p, const Head& at) {
  if (blockIdx.x >= p.early_blocks || threadIdx.x != 0) return;
  unsigned guess = at.batch;
  if (p.slots.data) guess = __ldcg(reinterpret_cast<const unsigned*>(p.slots.data + at.batch * p.slots.stride));
  prefetch_head<Stored>(p, slot_at(p, guess), at.head);
}

// For one warp. Calls into L2 what start_copies takes from the pool, so that the wait for a slot is followed by a short
// one. On an H100 it saves 1.3 of 103.6 us, at batch 128 and rank 4 with a bfloat16 state.
__device__ __forceinline__ void prefetch_copies(const Copies& copies, Slot slot, unsigned head) {
  static_assert(kQ * kCopyLanes <= 32, "a warp covers all the copies from the pool, which come before q's");
  const unsigned index = threadIdx.x % 32 / kCopyLanes, lane = threadIdx.x % kCopyLanes;
  if (!slot || index >= copies.token_begin) return;
  const Copy& copy = copies.all[index];
  const char* from = copy.data + slot.index * copy.sequence_stride + head * copy.head_stride +
                     lane * copy.count / kCopyLanes * copy.piece_stride;
#pragma unroll 1
  for (unsigned rows = copy.rows; rows > 0; --rows, from += copy.row_stride) ptx::prefetch(from);
}

}  // namespace mamba3::step
