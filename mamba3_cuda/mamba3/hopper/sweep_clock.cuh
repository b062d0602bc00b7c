// The role of a sweep that runs furthest ahead: it loads q and k, and keeps the time.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// Each is loaded by a warp of its own: the writers' first.
template <class S>
__device__ __forceinline__ int key_panels(const Work& work) {
  static_assert(2 * Tile<kRows, S::N>::kPanels <= kGroupWarps);
  return (work.summary ? 1 : 2) * Tile<kRows, S::N>::kPanels;
}

template <class S, int kBlocks>
__device__ __forceinline__ void write_end_time(const SweepParams& p, const Work& work, const float (&phase)[kBlocks],
                                               const float (&initial_angle)[kBlocks], float decay_sum, int lane) {
  if (work.skips_end) return;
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
          work.steps > 0 ? to_state_angle(phase[block]) : initial_angle[block];
    }
  }
}

// kNone is for plain keys. kRates is for what squash.cu has made of the angles.
enum class Angles { kNone, kGiven, kRates };

// Starts the loads of q and k, and computes each tile's scalars and turns while they are under way.
template <class S, Angles kAngles>
__device__ __forceinline__ void clock_role(const SweepParams& p, const Work& work, typename S::Shared& shared) {
  using T = typename S::T;
  using KeyTile = Tile<kRows, S::N>;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  constexpr bool kPlainKeys = kAngles == Angles::kNone;
  const Place at;
  const int blocks = kMaxBlocks == 1 || kAngles != Angles::kGiven ? 1 : angle_blocks(p.shape);
  const int group = work.head / (p.shape.heads / p.shape.groups);
  const uint32_t panel = at.warp % KeyTile::kPanels;
  const CUtensorMap& map = (at.warp < KeyTile::kPanels) == S::kBackwards ? p.q_map : p.k_map;
  const Stretch first = S::stretch_of(work, 0);
  Clock<T, S::kTokens, kAngles == Angles::kRates> clock(p.shape, p.in, p.options, first, 0,
                                                        S::kBackwards ? -S::kTokens : S::kTokens, shared.totals,
                                                        S::kClockBarrier, at);
  clock.fetch_steps(first.remaining);
  clock.fetch_angles(first.remaining, blocks - 1);

  float* const first_phase = p.records.phases + work.first_record * kMaxAngles + at.lane;
  const auto recorded_phase = [&](int step, int block) {
    return first_phase + int64_t{step} * (S::record_step(work) * kMaxAngles) + kBlockAngles * block;
  };
  const auto fetch_phase = [&](int step, int block) {
    return __uint_as_float(ptx::load_global_if<uint32_t>(step < work.steps, recorded_phase(step, block)));
  };
  float phase[kMaxBlocks] = {}, initial_angle[kMaxBlocks] = {}, decay_sum = 0;
#pragma unroll
  for (int block = 0; block < kMaxBlocks; ++block) {
    const int angle = kBlockAngles * block + at.lane;
    if (angle >= p.shape.angles) continue;
    if constexpr (S::kBackwards) {
      phase[block] = fetch_phase(0, block);
    } else if (work.resumed) {
      initial_angle[block] = *p.boundary.initial.angle.template at<float>(work.state_row, work.head, angle);
      phase[block] = wrap(initial_angle[block] * (1 / kTwoPi));
    } else if (work.cut_before >= 0 && !work.summary) {
      phase[block] = p.cuts.phases[work.at_cut(work.cut_before) * kMaxAngles + angle];
    }
  }
  done_reading_state(p.shape);

  CheckpointSteps<S::kPass == Pass::kForward && !kPlainKeys> checkpoints(p, work);
  uint32_t turn = 0;  // of the ring of turns, through which a tile's second block goes ahead of its first
  for (uint32_t step = 0; step < work.steps; ++step) {
    if (checkpoints.is_due(step)) [[unlikely]] {
      float* const to = p.checkpoints.at_cuts.phases + checkpoints.take(p, shared.work) * kMaxAngles + at.lane;
#pragma unroll
      for (int block = 0; block < kMaxBlocks; ++block)
        ptx::store_global_if(at.warp == 0, to + kBlockAngles * block, phase[block]);
    }
    const uint32_t stage = step % S::kKeyStages;
    const Stretch here = S::stretch_of(work, step);
    const int next_remaining = S::stretch_of(work, step + 1).remaining;
    shared.tile_done.template wait_before<S::kKeyStages>(step);
    if (at.warp < key_panels<S>(work) && ptx::elect()) {
      shared.keys_loaded[step].arrive_expecting(KeyTile::kPanelBytes);
      ptx::load_box(shared.keys[stage].writers.address() + at.warp * KeyTile::kPanelBytes, map,
                    shared.keys_loaded[step], 64 * panel, here.token, 0, group, here.row);
    }
    const auto finish_block = [&](int block) {
      if (S::kPass == Pass::kReplay && !work.summary && at.warp == 0) *recorded_phase(step, block) = phase[block];
      phase[block] = clock.exchange(phase[block]);
      if constexpr (S::kBackwards) phase[block] = fetch_phase(step + 1, block);
      if (block == 0) clock.write(shared.scalars[stage]);
      shared.turns_free.template wait_before<2>(turn);
      if (!kPlainKeys) clock.write(shared.turns[turn % 2], at.lane, at.lane);
      shared.turns_ready[turn++].arrive_warp();
    };
    clock.begin_tile();
    if (blocks > 1) [[unlikely]] {
      clock.sum_phases(clock.rates());
      clock.fetch_angles(here.remaining, 0);
      finish_block(kMaxBlocks - 1);
    }
    if (!kPlainKeys) clock.sum_phases(clock.rates());
    clock.advance();
    clock.fetch_steps(next_remaining);
    if (!kPlainKeys) clock.fetch_angles(next_remaining, blocks - 1);
    // Only the records keep DRAM that busy: on an H100, Nsight Compute shows a load then taking longer than a tile.
    // Other distances were not measured.
    if constexpr (S::kPass != Pass::kForward) {
      constexpr int kAhead = 2;
      const int later = step + 1 + kAhead;
      clock.prefetch(kAhead, S::stretch_of(work, later).remaining);
      if (S::kBackwards && at.warp < blocks && later < work.steps) ptx::prefetch(recorded_phase(later, at.warp));
    }
    finish_block(0);
    decay_sum += clock.tile_decay();
  }

  wait_to_write_state(p.shape);
  if (at.warp == 0) write_end_time<S>(p, shared.work, phase, initial_angle, decay_sum, at.lane);
}

}  // namespace mamba3::hopper
