// The role of a sweep that runs furthest ahead: it loads q and k, and keeps the time.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// Each is loaded by a warp of its own: the writers' first.
template <class S>
__device__ __forceinline__ int key_panels(bool is_summary) {
  static_assert(2 * Tile<kRows, S::N>::kPanels <= kGroupWarps);
  return (is_summary ? 1 : 2) * Tile<kRows, S::N>::kPanels;
}

__device__ __forceinline__ float read_initial_angle(const SweepParams& p, const Work& work, int angle) {
  return *p.boundary.initial.angle.at<float>(angle_and_key_row(p, work), work.head, angle);
}

// Of the passes that go forward.
template <int kBlocks>
__device__ __forceinline__ void read_start_time(const SweepParams& p, const Work& work, float (&phase)[kBlocks],
                                                int lane) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int angle = kBlockAngles * block + lane;
    if (angle >= p.shape.angles) continue;
    if (work.resumed) {
      phase[block] = wrap(read_initial_angle(p, work, angle) * (1 / kTwoPi));
    } else {
      phase[block] = p.cuts.phases[work.at_cut(work.cut_before) * kMaxAngles + angle];
    }
  }
}

template <class S, int kBlocks>
__device__ __forceinline__ void write_end_time(const SweepParams& p, const Work& work, const float (&phase)[kBlocks],
                                               float decay_sum, int lane) {
  if (work.summary && lane == 0) p.cuts.decay_sums[work.at_cut(work.cut_after)] = decay_sum;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int angle = kBlockAngles * block + lane;
    if (S::kBackwards || angle >= p.shape.angles) continue;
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

// Starts the loads of q and k, and computes each tile's scalars and turns while they are under way.
template <class S, Angles kAngles>
__device__ __forceinline__ void clock_role(const SweepParams& p, const Bundle& bundle, typename S::Shared& shared) {
  using T = typename S::T;
  using KeyTile = Tile<kRows, S::N>;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  constexpr bool kPlainKeys = kAngles == Angles::kNone;
  const Place at;
  const Strand& strand = bundle.strand;
  const int blocks = kMaxBlocks == 1 || kAngles != Angles::kGiven ? 1 : angle_blocks(p.shape);
  const int group = strand.head / (p.shape.heads / p.shape.groups);
  const uint32_t panel = at.warp % KeyTile::kPanels;
  const CUtensorMap& map = (at.warp < KeyTile::kPanels) == S::kBackwards ? p.q_map : p.k_map;
  Course course = S::course_at(shared, 0);
  const Stretch first = S::stretch_of(course, strand.head, 0);
  Clock<T, S::kTokens, kAngles == Angles::kRates> clock(p.shape, p.in, p.options, first, 0, S::kTokenStep,
                                                        shared.totals, S::kClockBarrier, at);
  ptx::follow_earlier_grids();
  clock.fetch_steps(first.remaining);
  clock.fetch_angles(first.remaining, blocks - 1);

  const auto recorded_phase = [&](uint32_t step, int block) {
    return p.records.phases + S::record_number(p, course, step) * kMaxAngles + kBlockAngles * block + at.lane;
  };
  float phase[kMaxBlocks] = {}, decay_sum = 0;
  const auto fetch_phases = [&](uint32_t step) {
#pragma unroll
    for (int block = 0; block < kMaxBlocks; ++block) {
      const bool wanted = block < blocks && step < course.end_step;
      phase[block] = __uint_as_float(ptx::load_global_if<uint32_t>(wanted, recorded_phase(step, block)));
    }
  };
  if (S::kBackwards) fetch_phases(0);

  uint32_t step = 0, turn = 0;  // of the ring of turns, through which a tile's second block goes ahead of its first
#pragma unroll 1
  for (uint32_t member = 0;; ++member) {
    const Work& work = shared.works[member];
    if (step == course.end_step) course = S::course_at(shared, member);  // it has no tiles
    const uint32_t extras = course.extras;
    if constexpr (!S::kBackwards) {
#pragma unroll
      for (int block = 0; block < kMaxBlocks; ++block) phase[block] = 0;
      if (extras & Course::kStartState) [[unlikely]]
        read_start_time(p, work, phase, at.lane);
    }
    CheckpointSteps<S::kPass == Pass::kForward && !kPlainKeys> checkpoints(p, work, step,
                                                                           extras & Course::kCheckpoints);
    for (const uint32_t end_step = course.end_step; step < end_step;) {
      if (checkpoints.is_due(step)) {
        float* const to = p.checkpoints.at_cuts.phases + checkpoints.take(p, work) * kMaxAngles + at.lane;
#pragma unroll
        for (int block = 0; block < kMaxBlocks; ++block)
          ptx::store_global_if(at.warp == 0, to + kBlockAngles * block, phase[block]);
      }
      for (const uint32_t stop = checkpoints.next_or(end_step); step < stop; ++step) {
        const uint32_t stage = step % S::kKeyStages;
        const Stretch here = S::stretch_of(course, strand.head, step);
        shared.tile_done.template wait_before<S::kKeyStages>(step);
        if (at.warp < key_panels<S>(strand.summary) && ptx::elect()) {
          shared.keys_loaded[step].arrive_expecting(KeyTile::kPanelBytes);
          ptx::load_box(shared.keys[stage].writers.address() + at.warp * KeyTile::kPanelBytes, map,
                        shared.keys_loaded[step], 64 * panel, here.token, 0, group, here.row);
        }
        if (at.thread == 0) shared.remaining[stage] = here.remaining;
        if (S::kPass == Pass::kReplay && !strand.summary && at.warp < blocks) {
          *recorded_phase(step, at.warp) = at.warp == 0 ? phase[0] : phase[kMaxBlocks - 1];
        }
        const auto finish_block = [&](int block) {
          phase[block] = clock.exchange(phase[block]);
          if (S::kBackwards && block == 0) fetch_phases(step + 1);
          if (block == 0) clock.write(shared.scalars[stage]);
          shared.turns_free.template wait_before<2>(turn);
          if (!kPlainKeys) clock.write(shared.turns[turn % 2], at.lane, at.lane);
          shared.turns_ready[turn++].arrive_warp();
        };
        if (blocks > 1) [[unlikely]] {
          clock.begin_tile();
          clock.sum_phases(clock.rates());
          clock.fetch_angles(here.remaining, 0);
          finish_block(kMaxBlocks - 1);
        }
        // From here on the course is that of the next step. The branch comes first, or it would keep the scalars'
        // shuffles and the fetches from overlapping.
        clock.advance();
        if (step + 1 == end_step) [[unlikely]] {
          course = S::course_at(shared, member + 1);
          const Stretch first = S::stretch_of(course, strand.head, step + 1);
          clock.move_by(first.row - here.row, uint32_t(first.token) - here.token - uint32_t(S::kTokenStep));
        }
        const Stretch next = S::stretch_of(course, strand.head, step + 1);
        clock.begin_tile();
        if (!kPlainKeys) clock.sum_phases(clock.rates());
        clock.fetch_steps(next.remaining);
        if (!kPlainKeys) clock.fetch_angles(next.remaining, blocks - 1);
        // Only the records keep DRAM that busy: on an H100, Nsight Compute shows a load then taking longer than a tile.
        // Other distances were not measured.
        if constexpr (S::kPass != Pass::kForward) {
          constexpr int kAhead = 2;
          const uint32_t later = step + 1 + kAhead;
          clock.prefetch(kAhead, S::remaining_at(course, later));
          if (S::kBackwards && at.warp < blocks && later < course.end_step)
            ptx::prefetch(recorded_phase(later, at.warp));
        }
        finish_block(0);
        decay_sum += clock.tile_decay();
      }
    }
    if (at.warp == 0 && extras & Course::kEndState) [[unlikely]]
      write_end_time<S>(p, work, phase, decay_sum, at.lane);
    if (extras & Course::kLastScan) break;
  }
}

}  // namespace mamba3::hopper
