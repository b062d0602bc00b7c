// The two roles of a sweep that make Q and K.
#pragma once

#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

// Each is loaded by a warp of its own: the writers' first.
template <class S>
__device__ __forceinline__ int key_panels(const Work& work) {
  return (work.summary ? 1 : 2) * Tile<kRows, S::N>::kPanels;
}

// Starts the loads of q and k, and computes each tile's scalars and turns while they are under way.
template <class S>
__device__ __forceinline__ void clock_role(const SweepParams& p, const Work& work, typename S::Shared& shared) {
  using T = typename S::T;
  using KeyTile = Tile<kRows, S::N>;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  const Place at;
  const int blocks = kMaxBlocks == 1 ? 1 : angle_blocks(p.shape);
  const int group = work.head / (p.shape.heads / p.shape.groups);
  const uint32_t panel = at.warp % KeyTile::kPanels;
  const CUtensorMap& map = (at.warp < KeyTile::kPanels) == S::kBackwards ? p.q_map : p.k_map;
  const Stretch first = S::stretch_of(work, 0);
  Clock<T, S::kTokens> clock(p.shape, p.in, p.options, first, 0, S::kBackwards ? -S::kTokens : S::kTokens,
                             shared.totals, S::kClockBarrier, at);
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

  uint32_t turn = 0;  // of the ring of turns, through which a tile's second block goes ahead of its first
  for (uint32_t step = 0; step < work.steps; ++step) {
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
      clock.write(shared.turns[turn % 2], at.lane, at.lane);
      shared.turns_ready[turn++].arrive_warp();
    };
    clock.begin_tile();
    if (blocks > 1) [[unlikely]] {
      clock.sum_phases(clock.rates());
      clock.fetch_angles(here.remaining, 0);
      finish_block(kMaxBlocks - 1);
    }
    clock.sum_phases(clock.rates());
    clock.advance();
    clock.fetch_steps(next_remaining);
    clock.fetch_angles(next_remaining, blocks - 1);
    finish_block(0);
    decay_sum += clock.tile_decay();
  }

  wait_to_write_state(p.shape);
  if (at.warp != 0) return;
  if (work.summary && at.lane == 0) p.cuts.decay_sums[work.at_cut(work.cut_after)] = decay_sum;
#pragma unroll
  for (int block = 0; block < kMaxBlocks; ++block) {
    const int angle = kBlockAngles * block + at.lane;
    if (S::kBackwards || angle >= p.shape.angles) continue;
    if (work.cut_after >= 0) {
      (work.summary ? p.cuts.phase_sums : p.cuts.phases)[work.at_cut(work.cut_after) * kMaxAngles + angle] =
          phase[block];
    } else if (p.boundary.final.angle && work.slice == 0) {
      *p.boundary.final.angle.template at<float>(work.state_row, work.head, angle) =
          work.steps > 0 ? to_state_angle(phase[block]) : initial_angle[block];
    }
  }
}

// Four neighbouring rotary pairs of one row: 16 bytes in a row if interleaved, or twice 8 bytes half a row apart.
template <int N, bool kInterleaved>
struct Quad {
  uint32_t words[4];

  static __device__ __forceinline__ int column(int quad, int element) {
    return kInterleaved ? 8 * quad + element : 4 * quad + element % 4 + element / 4 * (N / 2);
  }

  // From a quad's offset in a tile to that of the same quad of `block`, `down` rows on within an aligned run of rows.
  static __device__ __forceinline__ uint32_t move(uint32_t offset, int block, int down, int element) {
    const uint32_t columns = Tile<kRows, N>::offset(0, column(8 * block, element));
    return (offset ^ (columns % 128 ^ 16 * down)) + columns / 128 * 128 + 128 * down;
  }

  __device__ __forceinline__ void load(uint32_t tile, uint32_t offset, int block, int down) {
    ptx::load_shared<kInterleaved ? 4 : 2>(words, tile + move(offset, block, down, 0));
    if (!kInterleaved) ptx::load_shared<2>(words + 2, tile + move(offset, block, down, 4));
  }

  __device__ __forceinline__ void store(uint32_t tile, uint32_t offset, int block, int down) const {
    ptx::store_shared<kInterleaved ? 4 : 2>(tile + move(offset, block, down, 0), words);
    if (!kInterleaved) ptx::store_shared<2>(tile + move(offset, block, down, 4), words + 2);
  }

  // Without `turns`, only adds the bias.
  template <class T>
  __device__ __forceinline__ void transform(const float (&bias)[8], const float2* turns) {
    float x[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(words[i]);
      x[2 * i] = pair.x + bias[2 * i], x[2 * i + 1] = pair.y + bias[2 * i + 1];
    }
    if (turns) {
#pragma unroll
      for (int i = 0; i < 4; ++i) rotate(x[kInterleaved ? 2 * i : i], x[kInterleaved ? 2 * i + 1 : i + 4], turns[i]);
    }
    pack_all<T>(words, x);
  }
};

// Adds the biases to q and k and turns them, in place. A thread has four rows of one rank, and a quad of each block.
template <class S, bool kInterleaved, bool kSummary>
__device__ __forceinline__ void rotation_role(const SweepParams& p, const Work& work, typename S::Shared& shared) {
  using T = typename S::T;
  using Quad = Quad<S::N, kInterleaved>;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  constexpr int kSides = kSummary ? 1 : 2;  // writers, then readers
  const Place at;
  const int blocks = angle_blocks(p.shape);
  const int own_quad = at.thread % 8, first_row = at.thread / 8 * 4, first_token = first_row % S::kTokens;

  float bias[kSides][kMaxBlocks][8];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    const View<3>& view = (side == 0) == S::kBackwards ? p.in.q_bias : p.in.k_bias;
#pragma unroll
    for (int i = 0; i < 8 * kMaxBlocks; ++i) {
      const int column = Quad::column(i / 8 * 8 + own_quad, i % 8);
      bias[side][i / 8][i % 8] = load_or<T>(0.f, view, work.head, first_row / S::kTokens, column);
    }
  }

  const uint32_t first_offset = kept(Tile<kRows, S::N>::offset(first_row, Quad::column(own_quad, 0)));
  const uint32_t first_turn = kept((first_token * kBlockAngles + 4 * own_quad) * sizeof(uint32_t));
  uint32_t turn = 0;
  for (uint32_t step = 0; step < work.steps; ++step) {
    const auto tile = [&](int side) {
      return shared.keys[step % S::kKeyStages].writers.address() + side * sizeof(Tile<kRows, S::N>);
    };
    // Two rows at a time, of the blocks from `low` to `high`; only the lowest is turned. The loop stays rolled, because
    // all the roles together must fit in the instruction cache.
    const auto transform = [&](int low, int high) {
      shared.turns_ready.wait(turn);
      uint32_t offset = first_offset, turns_at = ptx::shared_address(&shared.turns[turn % 2]) + first_turn;
#pragma unroll 1
      for (int pair = 0; pair < 2;
           ++pair, offset = Quad::move(offset, 0, 2, 0), turns_at += 2 * sizeof(shared.turns[0].pairs[0])) {
        Quad quads[kMaxBlocks][2][kSides];
        uint32_t pairs[2][4];
#pragma unroll
        for (int i = 0; i < (high - low + 1) * 2 * kSides; ++i) {
          const int block = high - i / kSides / 2, down = i / kSides % 2, side = i % kSides;
          quads[block][down][side].load(tile(side), offset, block, down);
        }
#pragma unroll
        for (int down = 0; down < 2; ++down)
          ptx::load_shared<4>(pairs[down], turns_at + down * sizeof(shared.turns[0].pairs[0]));
#pragma unroll
        for (int i = 0; i < (high - low + 1) * 2 * kSides; ++i) {
          const int block = high - i / kSides / 2, down = i / kSides % 2, side = i % kSides;
          const float2 turns[4] = {unpack<f16>(pairs[down][0]), unpack<f16>(pairs[down][1]),
                                   unpack<f16>(pairs[down][2]), unpack<f16>(pairs[down][3])};
          quads[block][down][side].template transform<T>(bias[side][block], block == low ? turns : nullptr);
          quads[block][down][side].store(tile(side), offset, block, down);
        }
      }
      shared.turns_free[turn++].arrive_warp();
    };
    shared.keys_loaded.wait(step);
    if (kMaxBlocks > 1 && blocks > 1) [[unlikely]] {
      transform(kMaxBlocks - 1, kMaxBlocks - 1), transform(0, 0);
    } else {
      transform(0, kMaxBlocks - 1);
    }
    // Rows past the end may hold the next sequence, NaNs and all.
    if (const int remaining = S::stretch_of(work, step).remaining; remaining < S::kTokens) [[unlikely]] {
#pragma unroll 1
      for (int down = 0; down < 4; ++down) {
        if (first_token + down < remaining) continue;
#pragma unroll
        for (int i = 0; i < kSides * kMaxBlocks; ++i) Quad{}.store(tile(i % kSides), first_offset, i / kSides, down);
      }
    }
    ptx::fence_async_shared();
    shared.keys_ready[step].arrive_warp();
  }
}

}  // namespace mamba3::hopper
