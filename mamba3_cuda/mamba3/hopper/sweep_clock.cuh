// The role of a sweep that runs furthest ahead: it keeps the time, and its warps take the jobs in turn.
#pragma once

#include "mamba3/hopper/sweep_jobs.cuh"

namespace mamba3::hopper {

__device__ __forceinline__ float read_initial_angle(const SweepParams& p, const Work& work, int angle) {
  return *p.boundary.initial.angle.at<float>(angle_and_key_row(p, work), work.head, angle);
}

// Of the passes that go forward.
template <int kBlocks>
__device__ __forceinline__ void read_start_phases(const SweepParams& p, const Work& work, float (&phase)[kBlocks],
                                                  int first_angle) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int angle = kBlockAngles * block + first_angle;
    if (angle >= p.shape.angles) continue;
    if (work.resumed) {
      phase[block] = wrap(read_initial_angle(p, work, angle) * (1 / kTwoPi));
    } else {
      phase[block] = p.cuts.phases[work.at_cut(work.cut_before) * kMaxAngles + angle];
    }
  }
}

template <int kBlocks>
__device__ __forceinline__ void write_end_phases(const SweepParams& p, const Work& work, const float (&phase)[kBlocks],
                                                 int first_angle) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int angle = kBlockAngles * block + first_angle;
    if (angle >= p.shape.angles) continue;
    if (work.cut_after >= 0) {
      (work.summary ? p.cuts.phase_sums : p.cuts.phases)[work.at_cut(work.cut_after) * kMaxAngles + angle] =
          phase[block];
    } else if (p.boundary.final.angle && work.slice == 0) {
      *p.boundary.final.angle.template at<float>(work.final_row, work.head, angle) =
          work.steps > 0 ? to_state_angle(phase[block])
          : work.resumed ? read_initial_angle(p, work, angle)
                         : 0;
    }
  }
}

// kNone is for plain keys. kRates is for what squash.cu has made of the angles.
enum class Angles { kNone, kGiven, kRates };

// A trip of the loop fetches for one tile, hands over the tile before, and then uses what it fetched. So the wait for
// the rotation covers the loads, and a new member starts outside the loop, where it does not crowd the instruction
// cache.
template <class S, Angles kAngles>
__device__ __forceinline__ void clock_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  using T = typename S::T;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  constexpr bool kHasTurns = kAngles != Angles::kNone;
  const Place at;
  const Strand& strand = bundle.strand;
  const int blocks = kMaxBlocks == 1 || kAngles != Angles::kGiven ? 1 : angle_blocks(p.shape);
  ScalarClock<T, S::kTokens> scalars(p.in, at);
  PhaseClock<T, S::kTokens, kAngles == Angles::kRates> phases(p.shape, p.in, p.options, shared.steps, at);
  const int angle = phases.angle(0, at);

  // A job takes ten cycles an instruction, so the warps do them in turn. In a summary, none of these warps does.
  enum Job { kScalars = 0, kKeys = 2, kValues = 3 };
  const uint32_t worker = strand.summary ? kGroupWarps : at.warp;
  const auto has_job = [&](Job job, uint32_t step) { return worker == (step + job) % kGroupWarps; };
  Porter<S> porter(p, bundle, shared, at);
  constexpr int kValuesLag = S::kKeyStages - S::kValueStages;  // so that both rings are free at the same time

  uint32_t step = 0, turn = 0;  // of the ring of turns, through which a tile's second block goes ahead of its first
  const auto hand_over = [&](uint32_t of_step, bool is_later) {
    shared.turns_free.template wait_before<2>(turn);
    if (kHasTurns) phases.write(shared.turns[turn % 2]);
    (is_later ? shared.later_turns_ready[of_step] : shared.keys_loaded[of_step]).arrive_warp_if(true);
    ++turn;
  };
#pragma unroll 1
  for (uint32_t member = 0;; ++member) {
    const Work& work = shared.works[member];
    const Course course = S::course_at(shared, member);
    const auto tile_at = [&](uint32_t at_step) { return S::stretch_of(course, strand.head, at_step); };
    const auto recorded_phases = [&](uint32_t at_step) {
      return p.records.phases + uint64_t{record_number(course.record, strand, at_step)} * kMaxAngles + angle;
    };
    const Timelines lines(p.in, tile_at(step), phases.loaded_angle());
    CheckpointSteps<S::kPass == Pass::kForward && kHasTurns> checkpoints(p, work, step,
                                                                         course.extras & Course::kCheckpoints);
    const bool has_last_tile = step < course.end_step && course.end_step == bundle.steps;
    if (member == 0) ptx::follow_earlier_grids();
    float phase[kMaxBlocks] = {};
    if (!S::kBackwards && course.extras & Course::kStartState) [[unlikely]]
      read_start_phases(p, work, phase, angle);
    while (step < course.end_step) {
      if (checkpoints.is_due(step)) {
        float* const to = p.checkpoints.at_cuts.phases + checkpoints.take(p, work) * kMaxAngles + angle;
#pragma unroll
        for (int block = 0; block < kMaxBlocks; ++block)
          ptx::store_global_if(at.c == 0, to + kBlockAngles * block, phase[block]);
      }
      for (const uint32_t stop = checkpoints.next_or(course.end_step); step < stop; ++step) {
        // Only the records keep DRAM so busy that a load takes longer than a tile, as Nsight Compute shows on an H100.
        const Stretch tile = tile_at(step), later = tile_at(step + kPrefetchAhead);
        const bool prefetches = S::kPass != Pass::kForward && later.remaining >= S::kTokens;
        if constexpr (kHasTurns) {
          phases.fetch(lines, tile, blocks - 1);
#pragma unroll
          for (int block = 0; S::kBackwards && block < kMaxBlocks; ++block) {
            phase[block] = __uint_as_float(
                ptx::load_global_if<uint32_t>(block < blocks, recorded_phases(step) + kBlockAngles * block));
          }
          if (S::kBackwards && prefetches) ptx::prefetch(recorded_phases(step + kPrefetchAhead));
          if (prefetches && (kAngles == Angles::kRates || p.shape.angles > 0)) phases.prefetch(lines, later);
        }
        if (has_job(kScalars, step)) {
          scalars.fetch(lines, tile);
          if (prefetches) scalars.prefetch(lines, later);
        }

        if (step > 0) hand_over(step - 1, blocks > 1);

        if (has_job(kKeys, step)) {
          load_keys<S, /*kWithReaders=*/true>(p, tile, strand.group, step, shared);
          if (!S::kScoresArePorter) porter.prefetch(course, step);
          __syncwarp();
        }
        if (!S::kScoresArePorter && has_job(kValues, step)) porter.exchange(int(step) - kValuesLag);
        if constexpr (S::kPass == Pass::kReplay) {
          ptx::store_global_if(at.c < (strand.summary ? 0 : blocks), recorded_phases(step) + kBlockAngles * at.c,
                               at.c == 0 ? phase[0] : phase[kMaxBlocks - 1]);
        }
        if (has_job(kScalars, step)) write_scalars<S>(scalars, step, shared);
        if (blocks > 1) [[unlikely]] {
          phase[kMaxBlocks - 1] = phases.sum(phase[kMaxBlocks - 1]);
          phases.fetch_angles(lines, tile, 0);
          hand_over(step, false);
        }
        if (kHasTurns) phase[0] = phases.sum(phase[0]);
      }
    }
    if (has_last_tile) hand_over(step - 1, blocks > 1);
    if (!S::kBackwards && course.extras & Course::kEndState) [[unlikely]] {
      __syncwarp();  // the other lanes of an angle may still be reading it from the same pool
      if (at.c == 0) write_end_phases(p, work, phase, angle);
      __syncwarp();
    }
    if (course.extras & Course::kLastScan) break;
  }
  // Each warp has one turn left at most.
  static_assert(S::kKeyStages <= kGroupWarps);
  step += (at.warp - step - kValues) % kGroupWarps;
  if (!S::kScoresArePorter && !strand.summary && step < bundle.steps + S::kKeyStages)
    porter.exchange(int(step) - kValuesLag);
}

}  // namespace mamba3::hopper
