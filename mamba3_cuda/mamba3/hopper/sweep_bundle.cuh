// How a block of a sweep lays out the items of its bundle as one run of steps.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// A whole warp calls this, and each lane finds one member. Those with tiles come first, then those that only hand a
// state on, and then those that are padding.
template <class S>
__device__ __forceinline__ void lay_out_bundle(const SweepParams& p, typename S::Shared& shared) {
  static_assert(kBundleSize == 32, "a lane for each member");
  const uint32_t lane = threadIdx.x % 32, lanes_below = (1u << lane) - 1;
  const Work work = find_work(p, lane, S::kTokens, S::kBackwards);
  const uint32_t steps = work.task == Task::kScan ? work.steps : 0;
  const uint32_t with_tiles = __ballot_sync(kAllLanes, steps > 0);
  const uint32_t scanned = __ballot_sync(kAllLanes, work.task == Task::kScan);
  const uint32_t wanted = __ballot_sync(kAllLanes, work.task != Task::kNothing);
  const uint32_t earlier_kinds = steps > 0 ? 0 : work.task == Task::kScan ? with_tiles : scanned;
  const uint32_t up_to_own_kind = steps > 0 ? with_tiles : work.task == Task::kScan ? scanned : wanted;
  const uint32_t member = __popc(earlier_kinds | (up_to_own_kind & lanes_below));

  const uint32_t all_steps = __reduce_add_sync(kAllLanes, steps);
  uint32_t end_step = steps;
  if (with_tiles > 1) {
#pragma unroll 1
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
      const uint32_t below = __shfl_up_sync(kAllLanes, end_step, distance);
      if (lane >= distance) end_step += below;
    }
  }
  if (work.task == Task::kScan) {
    Course course = S::course_of(p, work, steps > 0 ? end_step - steps : all_steps);
    if (member + 1 == __popc(scanned)) course.extras |= Course::kLastScan;
    shared.courses[member] = course;
  }
  if (work.task != Task::kNothing) shared.works[member] = work;
  if (lane > 0) return;
  shared.bundle = {.strand = {work.head, work.slice, work.head / (p.shape.heads / p.shape.groups), work.summary,
                              S::record_step(work)},
                   .steps = all_steps,
                   .scans = uint32_t(__popc(scanned)),
                   .members = uint32_t(__popc(wanted))};
}

// The output of tokens that are padding. The whole block calls this.
template <class S>
__device__ __forceinline__ void write_zeros(const SweepParams& p, const Work& work) {
  const int ranks = S::kPass == Pass::kForward && p.options.keep_ranks ? p.shape.rank : 1;
  const int channel = kChannels * work.slice + threadIdx.x % 8 * 8;
  const Sequence& gap = work.sequence;
  if (!p.out || channel >= p.shape.headdim) return;
#pragma unroll 1
  for (int token = gap.begin + threadIdx.x / 8; token < gap.end; token += kSweepThreads / 8) {
#pragma unroll 1
    for (int r = 0; r < ranks; ++r) {
      *reinterpret_cast<uint4*>(p.out.template at<typename S::T>(gap.row, token, r, work.head, channel)) = {};
    }
  }
}

}  // namespace mamba3::hopper
