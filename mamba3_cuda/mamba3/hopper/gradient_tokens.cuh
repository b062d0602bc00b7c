// The role of the gradient kernel that works per token: it feeds the two sides, and differentiates the scalars and the
// angles from what they leave.
#pragma once

#include "mamba3/hopper/gradient_layout.cuh"
#include "mamba3/hopper/mask.cuh"

namespace mamba3::hopper {

template <class G>
class TokenRole {
 public:
  using T = typename G::T;
  using Stage = typename G::Stage;
  using Rates = typename Clock<T, G::kTokens>::Rates;
  static constexpr int kOwn = G::kOwn;

  __device__ __forceinline__ TokenRole(const GradientParams& p, const TileWork& work, typename G::Shared& shared)
      : p_(p),
        work_(work),
        shared_(shared),
        fragment_(Tile<kRows>::fragment(at_)),
        position_(kept(angle_position(at_.lane, p.options.interleaved))),
        clock_(p.shape, p.in, p.options, {work.row, work.first_head, work.token, work.remaining}, 1, 0, shared.totals,
               G::kTokenBarrier, at_) {
    const Shape& shape = p.shape;
    const int first_token = work.token + kOwn * at_.warp;
    const int64_t angle_part = p.angles_per_head ? strand_of(p, work, 0) : work.part;
    angle_sums_ = p.buffers.angle_sums + angle_part * angle_blocks(shape) * angle_plane() +
                  (work.row * shape.seqlen + first_token) * kBlockAngles + at_.lane;
    token_sums_ =
        p.buffers.token_sums + (((work.layer * shape.batch + work.row) * shape.heads + work.first_head) * shape.seqlen +
                                first_token + at_.lane) *
                                   kTokenGradients;
    phases_ = p.buffers.records.phases + work.record(p, 0, work.layer) * kMaxAngles + at_.lane;
  }

  __device__ __forceinline__ void run() {
    load_keys();
    fetch_times(0);
    for (uint32_t i = 0; i < std::size(shared_.column_flow[0]); i += 16)
      shared_.column_flow[at_.warp][i + at_.lane % 16] = 0;
    // One loop from the first load to the last gradient, so that each stage's code is there once.
    for (int step = -1; step <= work_.heads; ++step) {
      if (step > 0) finish_head(step - 1);
      if (step + 1 < work_.heads) load(step + 1);
      if (step >= 0 && step < work_.heads) make_scores(step);
      if (step + 1 < work_.heads) prepare(step + 1);
    }
  }

 private:
  __device__ __forceinline__ bool two_blocks() const {
    return G::kMaxBlocks > 1 && __builtin_expect(p_.shape.angles > kBlockAngles, false);
  }
  __device__ __forceinline__ int64_t angle_plane() const { return p_.shape.batch * p_.shape.seqlen * kBlockAngles; }
  __device__ __forceinline__ void sync() const { ptx::sync_threads(G::kTokenBarrier, kGroupThreads); }

  __device__ __forceinline__ void load_keys() const {
    if (at_.warp != 0 || !ptx::elect()) return;
    using KeyTile = Tile<kRows, G::N>;
    const int group = work_.first_head / (p_.shape.heads / p_.shape.groups);
    shared_.keys_loaded[0].arrive_expecting(sizeof(shared_.raw));
#pragma unroll
    for (int i = 0; i < 2 * KeyTile::kPanels; ++i) {
      ptx::load_box(shared_.raw[0].address() + i * KeyTile::kPanelBytes, i < KeyTile::kPanels ? p_.q_map : p_.k_map,
                    shared_.keys_loaded[0], 64 * (i % KeyTile::kPanels), work_.token, 0, group, work_.row);
    }
  }

  __device__ __forceinline__ void load(uint32_t step) const {
    if (at_.warp == 0 && ptx::elect()) {
      Stage& stage = shared_.stages[step % 2];
      ptx::Barrier& loaded = shared_.loaded[step];
      const auto* record =
          reinterpret_cast<const TileRecord<G::N>*>(p_.buffers.records.tiles) + work_.record(p_, step, work_.layer);
      const auto* weights =
          reinterpret_cast<const typename G::Weights*>(p_.buffers.weights) + strand_of(p_, work_, step);
      const int channel = kChannels * work_.layer, head = work_.first_head + step;
      loaded.arrive_expecting(sizeof(*record) + sizeof(*weights) + sizeof(Tile<G::kTokens>));
      ptx::load_box(shared_.v_address(step), p_.v_map, loaded, channel, work_.token, 0, head, work_.row);
      ptx::load_bytes(ptx::shared_address(&stage.weights), weights, sizeof(*weights), loaded);
      ptx::load_bytes(ptx::shared_address(&stage.record), record, sizeof(*record), loaded);
      // A stage is free for too short a time to cover a trip to DRAM.
      if (step + 1 < work_.heads) {
        ptx::prefetch_bytes(record + slices(p_.shape), sizeof(*record));
        ptx::prefetch_box(p_.v_map, channel, work_.token, 0, head + 1, work_.row);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void fetch_times(uint32_t step) {
    const bool exists = step < work_.heads;
    clock_.fetch_steps(exists ? work_.remaining : 0);
#pragma unroll
    for (int block = 0; block < G::kMaxBlocks; ++block) {
      const bool wanted = exists && kBlockAngles * block + at_.lane < p_.shape.angles;
      start_phase_[block] = __uint_as_float(ptx::load_global_if<uint32_t>(wanted, phases_ + kBlockAngles * block));
    }
    phases_ += slices(p_.shape) * kMaxAngles;
  }

  // Shared angles need this once. Angles per head need it for each use, as there is room for only one head's.
  __device__ __forceinline__ void compute_rates(int steps_back) {
#pragma unroll 1
    for (int block = 0; block < 1 + two_blocks(); ++block) {
      clock_.fetch_angles(work_.remaining, block, steps_back);
      const Rates rates = clock_.rates();
#pragma unroll
      for (int i = 0; i < kOwn; i += 2)
        store_pair(shared_.rates[block][i / 2][at_.thread], rates.of[i], rates.of[i + 1]);
    }
  }

  __device__ __forceinline__ Rates read_rates(int block) const {
    Rates rates;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const float2 pair = load_pair(shared_.rates[block][i / 2][at_.thread]);
      rates.of[i] = pair.x, rates.of[i + 1] = pair.y;
    }
    return rates;
  }

  // The scalars, the turns and V.
  __device__ __forceinline__ void prepare(uint32_t step) {
    Stage& stage = shared_.stages[step % 2];
    if (step == 0 || p_.in.angles.stride[2] != 0) [[unlikely]] {
      compute_rates(0);
    }
    clock_.begin_tile();
    const auto write_turns = [&](int block) {
      clock_.sum_phases(read_rates(block));
      clock_.exchange(start_phase_[block]);
      if (p_.shape.angles > 0) clock_.write(stage.turns[block], position_, position_ ^ 16);
    };
    if (two_blocks()) write_turns(G::kMaxBlocks - 1);
    write_turns(0);
    clock_.write(stage.scalars);
    shared_.loaded.wait(step);
    if (G::R > 1 || __builtin_expect(p_.in.mimo_v || work_.remaining < G::kTokens, false)) make_values(step);
    shared_.prepared[step].arrive_warp();
    clock_.advance();
    fetch_times(step + 1);
  }

  // V = v mimo_v, and zero past the end. A thread has eight channels of four rows of one rank.
  __device__ __forceinline__ void make_values(uint32_t step) const {
    const Stage& stage = shared_.stages[step % 2];
    const uint32_t column = at_.thread % 8 * 8, first_row = at_.thread / 8 * 4, first_token = first_row % G::kTokens;
    const float4* weights = reinterpret_cast<const float4*>(&stage.weights.mimo_v[first_row / G::kTokens][column]);
    const float w[8] = {weights[0].x, weights[0].y, weights[0].z, weights[0].w,
                        weights[1].x, weights[1].y, weights[1].z, weights[1].w};
    const auto down = [](uint32_t offset, int rows) { return (offset ^ 16 * rows) + rows * Tile<kRows>::kRowBytes; };
    uint32_t words[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t from = shared_.v_address(step) + down(Tile<kRows>::offset(first_token, column), i);
      if (first_token + i < work_.remaining) ptx::load_shared<4>(words[i], from);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 v = unpack<T>(words[i][j]);
        words[i][j] = pack<T>(v.x * w[2 * j], v.y * w[2 * j + 1]);
      }
      const uint32_t to = stage.values.address() + down(Tile<kRows>::offset(first_row, column), i);
      ptx::store_shared<4>(to, words[i]);
    }
    ptx::fence_async_shared();
  }

  // scores = (dY V') * M, and the sums of the pairs (Q K') * (dY V').
  __device__ __forceinline__ void make_scores(uint32_t step) const {
    Stage& stage = shared_.stages[step % 2];
    float yv[32], qk[32];
    shared_.rotated_ready.wait(step);
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma::multiply<T>(yv, stage.record.dy.over_rows(i), stage.values.over_columns(i), i > 0);
#pragma unroll
    for (int i = 0; i < G::N / 16; ++i) {
      wgmma::multiply<T>(qk, shared_.rotated[kQuerySide].over_columns(i), shared_.rotated[kKeySide].over_columns(i),
                         i > 0);
    }
    wgmma::commit();
    const Mask<G::kTokens> mask(stage.scalars, at_);
    wgmma::wait<0>();
    wgmma::pin(yv), wgmma::pin(qk);
    sync();  // the scores take the place of V
    if (mask.kBlocks > 1) clear(stage.values, fragment_);

    float flow[2] = {}, same[2] = {}, pairs[8];
    mask.for_each_block(
        [&](int first, uint32_t index, const MaskBlock& block, const auto& yv_block, const auto& qk_block) {
          store_masked<T>(stage.values, fragment_, first + index, block, yv_block);
#pragma unroll
          for (int i = 0; i < 8; ++i)
            pairs[i] = first == 0 ? yv_block[i] * qk_block[i] : fmaf(yv_block[i], qk_block[i], pairs[i]);
          if (first + mask.kBlocks < 4) return;  // more ranks of the same tokens are to come
          float columns[4] = {};
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const int h = i / 2 % 2, column = i / 4 * 2 + i % 2;
            const float earlier = pairs[i] * block.earlier[i];
            columns[column] += earlier;
            flow[h] = fmaf(earlier, block.w[column], flow[h]);
            if (block.same[i]) same[h] += pairs[i];
          }
          reduce_scatter<4>(columns, at_.lane);
          shared_.column_flow[at_.warp][16 * index + at_.g / 4 * 8 + 2 * at_.c + at_.g / 2 % 2] = columns[0];
        },
        yv, qk);
    shared_.scores_ready[step].arrive_warp();
    float sums[4] = {flow[0], flow[1], same[0], same[1]};
    reduce_scatter<4, 2, 1>(sums, at_.lane);
    (at_.c < 2 ? shared_.row_flow : shared_.row_same)[16 * at_.warp + at_.c % 2 * 8 + at_.g] = sums[0];
  }

  // The gradient of a phase step is that of turning this token and all later ones. For the tile's first token that is a
  // contraction of the state with its adjoint, so no error is carried from tile to tile. Returns the gradient of dt, in
  // the lanes of the warp's tokens. Waits for the other warps.
  __device__ __forceinline__ float finish_angles(Stage& stage, uint32_t step, int block) const {
    const uint32_t angle = kBlockAngles * block + at_.lane, first_token = kOwn * at_.warp;
    float total = 0;
    if (p_.buffers.angle_offsets && work_.layer == 0) [[unlikely]] {
      total =
          p_.buffers
              .angle_offsets[(int64_t{work_.sequence} * p_.shape.heads + work_.first_head + step) * kMaxAngles + angle];
    }
    float earlier[kOwn], sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      earlier[i] = sum;
      float own = 0;
#pragma unroll
      for (int j = 0; j < 2 * G::R; ++j) {
        const float x = stage.crosses(j % 2)[block][j / 2 * G::kTokens + first_token + i][position_ ^ i % 2 * 16];
        own = j == 0 ? x : own + x;
      }
      sum += own;
    }
    shared_.cross_totals[block][at_.warp][at_.lane] = sum;
    total -= stage.scalars.from_start[G::kTokens - 1] * stage.state_cross[angle];
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) total += stage.query_cross[warp][kBlockAngles * block + position_];
    sync();
#pragma unroll
    for (int warp = 0; warp < 3; ++warp)
      total -= warp < at_.thread / 32 ? shared_.cross_totals[block][warp][at_.lane] : 0.f;

    const Rates rates = read_rates(block);
    float dsteps[kOwn], drates[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float dturn = total - earlier[i];
      dsteps[i] = dturn * rates.of[i], drates[i] = dturn * stage.scalars.dt[first_token + i];
    }
    if (p_.buffers.angle_sums) {
      // Only this thread adds to these addresses, so the order is fixed.
      float* sums = angle_sums_ + block * angle_plane();
      if (work_.remaining >= G::kTokens) [[likely]] {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) ptx::add_global(sums + i * kBlockAngles, drates[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          if (first_token + i < work_.remaining) ptx::add_global(sums + i * kBlockAngles, drates[i]);
        }
      }
    }
    reduce_scatter<kOwn, 16, 1>(dsteps, at_.lane);
    return kTwoPi * __shfl_sync(kAllLanes, dsteps[0], at_.lane * (32 / kOwn));
  }

  // The gradient of a decay is the sum of the paths that pass through its token: all that enter the tile, less those
  // that end at an earlier token, plus those that start at one.
  __device__ __forceinline__ void finish_head(uint32_t step) {
    Stage& stage = shared_.stages[step % 2];
    if (p_.in.angles.stride[2] != 0) [[unlikely]] {
      compute_rates(step + 1 < work_.heads ? 2 : 1);
    }
    if (step + 1 == work_.heads) sync();  // otherwise `prepare` has stood between the sums of the pairs and here
    shared_.crosses_ready.wait(step);

    const int token = kOwn * at_.warp + at_.lane % kOwn;
    const auto over_ranks = [&](const float* rows) {
      float sum = rows[token];
#pragma unroll
      for (int r = 1; r < G::R; ++r) sum += rows[r * G::kTokens + token];
      return sum;
    };
    const TokenScalars<G::kTokens>& scalars = stage.scalars;
    float dw = ptx::exp2(scalars.cs[G::kTokens - 1] - scalars.cs[token]) * over_ranks(stage.state_dots[kKeySide]);
#pragma unroll
    for (int i = 0; i < (G::R == 8 ? 8 : 4); ++i) dw += shared_.column_flow[i % 4][i / 4 * 8 + token];
    const float dgamma = dw + over_ranks(shared_.row_same);
    float entering = scalars.from_start[token] * over_ranks(stage.state_dots[kQuerySide]);
    const float ending = entering + over_ranks(shared_.row_flow) - scalars.w[token] * dw;
    float ended = ending;
#pragma unroll
    for (int distance = 1; distance < kOwn; distance *= 2) {
      ended = ptx::add_lane_below(ended, distance), entering = ptx::add_lane_below(entering, distance);
    }
    if (at_.lane == kOwn - 1) shared_.flow_totals[at_.warp] = {entering, entering - ended};
    float dadt = 0;
#pragma unroll
    for (const float4 parts : stage.state_dot) dadt += parts.x + parts.y + (parts.z + parts.w);
    dadt *= scalars.from_start[G::kTokens - 1];

    float dstep = 0;
    if (two_blocks()) dstep = finish_angles(stage, step, G::kMaxBlocks - 1);
    if (p_.shape.angles > 0) [[likely]] {
      dstep += finish_angles(stage, step, 0);
    } else {
      sync();
    }
#pragma unroll
    for (int warp = 0; warp < 4; ++warp)
      dadt += warp < at_.thread / 32 ? shared_.flow_totals[warp].y : shared_.flow_totals[warp].x;
    dadt -= ended - ending;

    const Shape& shape = p_.shape;
    float* to = token_sums_;
    if (at_.lane < kOwn && token < work_.remaining) {
      to[kOfAdt] = dadt, to[kOfGamma] = dgamma, to[kOfPhaseStep] = dstep;
      if (token + 1 < work_.remaining) to[kTokenGradients + kOfRest] = dw;
    }
    if (work_.starts_sequence) [[unlikely]] {
      const bool resumed = p_.buffers.first_rest && work_.layer == 0;
      const float rest =
          resumed ? p_.buffers.first_rest[int64_t{work_.sequence} * shape.heads + work_.first_head + step] : 0;
      if (at_.thread == 0) to[kOfRest] = rest;
    }
    token_sums_ += shape.seqlen * kTokenGradients;
    if (p_.angles_per_head) [[unlikely]] {
      angle_sums_ += slices(shape) * angle_blocks(shape) * angle_plane();
    }
    __syncwarp();
  }

  const GradientParams& p_;
  const TileWork& work_;
  typename G::Shared& shared_;
  const Place at_;
  const uint32_t fragment_, position_;
  Clock<T, G::kTokens> clock_;
  float start_phase_[G::kMaxBlocks];
  float *angle_sums_, *token_sums_;  // of the next head to finish
  const float* phases_;              // of the next head to fetch
};

}  // namespace mamba3::hopper
