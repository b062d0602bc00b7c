// The three roles of a sweep that do not touch the state, and so run ahead of it.
#pragma once

#include "mamba3/hopper/mask.cuh"
#include "mamba3/hopper/sweep_layout.cuh"

namespace mamba3::hopper {

template <int N>
__device__ __forceinline__ void load_keys(Tile<kRows, N>& tile, const CUtensorMap& map, ptx::Barrier& barrier,
                                          const Stretch& s, int group) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    ptx::load_box(tile.address() + panel * tile.kPanelBytes, map, barrier, 64 * panel, s.token, 0, group, s.row);
  }
}

// Starts the loads of q and k, and computes each tile's scalars and turns while they are under way.
template <class S>
__device__ __forceinline__ void clock_role(const SweepParams& p, const Work& work, typename S::Shared& shared) {
  using T = typename S::T;
  constexpr int kMaxBlocks = S::N / 2 / kBlockAngles;
  const Place at;
  const int blocks = kMaxBlocks == 1 ? 1 : angle_blocks(p.shape);
  const int group = work.head / (p.shape.heads / p.shape.groups);
  Clock<T, S::kTokens> clock(p.shape, p.in, p.options, shared.totals, S::kClockBarrier);
  clock.fetch_steps(S::stretch_of(work, 0));
  clock.fetch_angles(S::stretch_of(work, 0), 0);

  const auto recorded_phase = [&](int step, int block) {
    return p.records.phases + S::record_number(p, work, step) * kMaxAngles + kBlockAngles * block + at.lane;
  };
  float phase[kMaxBlocks] = {}, initial_angle[kMaxBlocks] = {}, decay_sum = 0;
#pragma unroll
  for (int block = 0; block < kMaxBlocks; ++block) {
    const int angle = kBlockAngles * block + at.lane;
    if (angle >= p.shape.angles) continue;
    if constexpr (S::kBackwards) {
      if (work.steps > 0) phase[block] = *recorded_phase(0, block);
    } else if (work.resumed) {
      initial_angle[block] = *p.boundary.initial.angle.template at<float>(work.state_row, work.head, angle);
      phase[block] = wrap(initial_angle[block] * (1 / kTwoPi));
    } else if (work.cut_before >= 0 && !work.summary) {
      phase[block] = p.cuts.phases[work.at_cut(work.cut_before) * kMaxAngles + angle];
    }
  }
  done_reading_state(p.shape);

  Cursor<S::kKeyStages> keys;
  Cursor<2> turns;
  for (int step = 0; step < work.steps; ++step, keys.advance()) {
    const Stretch here = S::stretch_of(work, step), next = S::stretch_of(work, step + 1);
    shared.keys_free[keys.stage].wait(keys.parity ^ 1);
    if (at.thread == 0) {
      auto& tiles = shared.keys[keys.stage];
      ptx::Barrier& loaded = shared.keys_loaded[keys.stage];
      loaded.arrive_expecting(work.summary ? sizeof(tiles.writers) : sizeof(tiles));
      load_keys(tiles.writers, S::kBackwards ? p.q_map : p.k_map, loaded, here, group);
      if (!work.summary) load_keys(tiles.readers, S::kBackwards ? p.k_map : p.q_map, loaded, here, group);
    }
    __syncwarp();
    clock.begin_tile();
    clock.fetch_steps(next);
#pragma unroll
    for (int block = 0; block < kMaxBlocks; ++block) {
      if (block == blocks) break;
      clock.sum_phases();
      clock.fetch_angles(block + 1 < blocks ? here : next, block + 1 < blocks ? block + 1 : 0);
      if (S::kPass == Pass::kReplay && !work.summary && at.warp == 0) *recorded_phase(step, block) = phase[block];
      phase[block] = clock.exchange(phase[block]);
      if (S::kBackwards && step + 1 < work.steps) phase[block] = *recorded_phase(step + 1, block);
      if (block == 0) clock.write(shared.scalars[keys.stage]);
      shared.turns_free[turns.stage].wait(turns.parity ^ 1);
      clock.write(shared.turns[turns.stage]);
      shared.turns_ready[turns.stage].arrive_warp();
      turns.advance();
    }
    decay_sum += clock.tile_decay();
  }

  wait_to_write_state(p.shape);
  if (at.warp != 0) return;
  if (work.summary && at.lane == 0) p.cuts.decay_sums[work.at_cut(work.cut_after)] = decay_sum;
  if constexpr (S::kBackwards) return;
#pragma unroll
  for (int block = 0; block < kMaxBlocks; ++block) {
    const int angle = kBlockAngles * block + at.lane;
    if (angle >= p.shape.angles) continue;
    if (work.cut_after >= 0) {
      (work.summary ? p.cuts.phase_sums : p.cuts.phases)[work.at_cut(work.cut_after) * kMaxAngles + angle] = phase[block];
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

  __device__ __forceinline__ void load(const Tile<kRows, N>& tile, int row, int quad) {
    ptx::load_shared<kInterleaved ? 4 : 2>(words, tile.address() + tile.offset(row, column(quad, 0)));
    if (!kInterleaved) ptx::load_shared<2>(words + 2, tile.address() + tile.offset(row, column(quad, 4)));
  }

  __device__ __forceinline__ void store(Tile<kRows, N>& tile, int row, int quad) const {
    ptx::store_shared<kInterleaved ? 4 : 2>(tile.address() + tile.offset(row, column(quad, 0)), words);
    if (!kInterleaved) ptx::store_shared<2>(tile.address() + tile.offset(row, column(quad, 4)), words + 2);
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

  Cursor<S::kKeyStages> keys;
  Cursor<2> turns;
  for (int step = 0; step < work.steps; ++step, keys.advance()) {
    const auto tile = [&](int side) -> auto& {
      return side == 0 ? shared.keys[keys.stage].writers : shared.keys[keys.stage].readers;
    };
    shared.keys_loaded[keys.stage].wait(keys.parity);
#pragma unroll
    for (int block = 0; block < kMaxBlocks; ++block) {
      const int quad = 8 * block + own_quad;
      Quad quads[4][kSides];
#pragma unroll
      for (int i = 0; i < 4 * kSides; ++i) quads[i / kSides][i % kSides].load(tile(i % kSides), first_row + i / kSides, quad);
      const auto finish_row = [&](int i, const float2* row_turns) {
#pragma unroll
        for (int side = 0; side < kSides; ++side) {
          quads[i][side].template transform<T>(bias[side][block], row_turns);
          quads[i][side].store(tile(side), first_row + i, quad);
        }
      };
      if (block == 0 || block < blocks) {
        uint32_t pairs[4][4];
        shared.turns_ready[turns.stage].wait(turns.parity);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::load_shared<4>(pairs[i], ptx::shared_address(&shared.turns[turns.stage].pairs[first_token + i][4 * own_quad]));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 row_turns[4] = {unpack<f16>(pairs[i][0]), unpack<f16>(pairs[i][1]), unpack<f16>(pairs[i][2]),
                                       unpack<f16>(pairs[i][3])};
          finish_row(i, row_turns);
        }
        shared.turns_free[turns.stage].arrive_warp();
        turns.advance();
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) finish_row(i, nullptr);
      }
    }
    // Rows past the end may hold the next sequence, NaNs and all.
#pragma unroll 1
    for (int i = max(S::stretch_of(work, step).remaining - first_token, 0); i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < kSides * kMaxBlocks; ++j) Quad{}.store(tile(j % kSides), first_row + i, j / kSides * 8 + own_quad);
    }
    ptx::fence_async_shared();
    shared.keys_ready[keys.stage].arrive_warp();
  }
}

// scores = (Q K') * M
template <class S>
__device__ __forceinline__ void scores_role(const Work& work, typename S::Shared& shared) {
  using T = typename S::T;
  const Place at;
  Cursor<S::kKeyStages> keys;
  Cursor<2> scores;
  for (int step = 0; step < work.steps; ++step, keys.advance(), scores.advance()) {
    const auto& tiles = shared.keys[keys.stage];
    const auto &q = S::kBackwards ? tiles.writers : tiles.readers, &k = S::kBackwards ? tiles.readers : tiles.writers;
    float products[32], mask[S::kTokens / 2];
    shared.keys_ready[keys.stage].wait(keys.parity);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < S::N / 16; ++i) wgmma::multiply<T>(products, q.over_columns(i), k.over_columns(i), i > 0);
    wgmma::commit();
    causal_mask(mask, shared.scalars[keys.stage], at);
    wgmma::wait<0>();
    wgmma::pin(products);

    uint32_t packed[16];
#pragma unroll
    for (int i = 0; i < 32; ++i) products[i] *= mask[i % (S::kTokens / 2)];
    pack_all<T>(packed, products);
    shared.scores_free[scores.stage].wait(scores.parity ^ 1);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      ptx::store_matrices<false>(shared.scores[scores.stage].fragment(at, block), packed + 4 * block);
    }
    ptx::fence_async_shared();
    shared.scores_ready[scores.stage].arrive_warp();
  }
}

}  // namespace mamba3::hopper
