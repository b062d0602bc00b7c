// The role of the gradient kernel that works per token. It feeds the panels, and differentiates the scalars from the
// sums that they leave.
#pragma once

#include "mamba3/hopper/gradient_layout.cuh"

namespace mamba3::hopper::gradient {

template <class T, int R>
class TokenRole {
 public:
  __device__ __forceinline__ TokenRole(const GradientParams& p, Memory<R>& shared) : p_(p), shared_(shared) {}

  // One loop from the first load to the last gradient, so that the code of each part is there once.
  __device__ __forceinline__ void run() {
    const int turns = uniform(shared_.tiles) * heads_;
    if (turns == 0) return;
    clear_scores();
    Task finished{}, scored{}, timed{}, loaded{};
#pragma unroll 1
    for (int turn = -2; turn <= turns; ++turn) {
      const Task later = after(loaded);
      if (turn >= 0 && turn < turns) make_scores(turn, scored);
      HeadClock clock;
      const bool keeps_clock = clock.is_kept_at(at_) && turn >= -1 && turn + 1 < turns;
      if (keeps_clock) clock.fetch(p_.in, work_of(timed).timelines, work_of(timed).at_step(timed.step), at_);
      if (turn >= 0) shared_.states_read.wait(turn);

      if (turn + 2 < turns) {
        if (at_.warp == kLoadingWarp && ptx::elect()) load(turn + 2, loaded, turn + 3 < turns ? &later : nullptr);
        if (clock.is_kept_at(at_)) clock.prefetch(work_of(loaded).timelines, work_of(loaded).at_step(loaded.step), at_);
      }
      __syncwarp();
      if (turn >= 1) {
        const uint32_t last = turn - 1;
        write_step_gradients(p_, work_of(finished), finished.step, shared_.heads[last % kStages],
                             shared_.sums[last % 2], at_);
      }
      __syncwarp();
      if (keeps_clock) {
        clock.write(clock.finish(at_), work_of(timed).remaining, shared_.heads[uint32_t(turn + 1) % kStages], at_);
      }
      finished = scored, scored = timed, timed = loaded, loaded = later;
    }
  }

 private:
  using HeadClock = fragments::HeadClock<T, R>;
  using Stage = typename Memory<R>::Stage;
  static constexpr int kTokens = Memory<R>::kTokens, kStages = Memory<R>::kStages;
  static constexpr int kLoadingWarp = R == 1 ? 0 : 1;  // it has the least else to do

  // What a turn is about.
  struct Task {
    int tile, step;
  };

  __device__ __forceinline__ Task after(Task task) const {
    return task.step + 1 < heads_ ? Task{task.tile, task.step + 1} : Task{task.tile + 1, 0};
  }

  __device__ __forceinline__ const Work& work_of(Task task) const { return shared_.works[task.tile]; }

  // For the blocks in which the mask is zero, which nobody writes again.
  __device__ __forceinline__ void clear_scores() const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) shared_.scores[i / kBlocks].store(i % kBlocks, {}, at_);
  }

  // Records are read once. If they stayed in L2, they would push out the bias sums, to which every tile adds.
  __device__ __forceinline__ void load(uint32_t turn, Task task, const Task* later) const {
    const Work& work = work_of(task);
    const int step = task.step;
    Stage& stage = shared_.stages[turn % kStages];
    ptx::Barrier& loaded = shared_.loaded[turn];
    const auto copy = [&](auto& to, const void* from) {
      ptx::load_bytes(ptx::shared_address(&to), from, sizeof(to), loaded);
    };
    loaded.arrive_expecting(2 * p_.state_bytes + sizeof(Tile<kTokens>) + sizeof(stage.dy) + sizeof(stage.own_products) +
                            sizeof(stage.weights) + sizeof(stage.phases));
    ptx::load_box(stage.v_address(), p_.v_map, loaded, kChannels * work.slice, work.token, 0, work.first_head + step,
                  work.row);
    ptx::load_bytes_once(stage.dy.address(), work.dy[step], sizeof(stage.dy), loaded);
    copy(stage.weights, work.weights[step]), copy(stage.own_products, work.own_products[step]);
    copy(stage.phases, work.phases[step]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::load_bytes_once(shared_.states[turn % 2][i].address(), work.states[i][step], p_.state_bytes, loaded);
    }
#ifdef GR_PREFETCH
    if (!later) return;
    const Work& next = work_of(*later);
    ptx::prefetch_bytes(next.dy[later->step], sizeof(stage.dy));
    for (int i = 0; i < 2; ++i) ptx::prefetch_bytes(next.states[i][later->step], p_.state_bytes);
#endif
  }

  // V = v mimo_v, and zero past the end. A thread has eight channels of four rows of one rank.
  __device__ __forceinline__ void make_values(const Stage& stage, int remaining) const {
    const uint32_t column = at_.thread % 8 * 8, first_row = at_.thread / 8 * 4, first_token = first_row % kTokens;
    const float4* weights = reinterpret_cast<const float4*>(&stage.weights.mimo_v[first_row / kTokens][column]);
    const float w[8] = {weights[0].x, weights[0].y, weights[0].z, weights[0].w,
                        weights[1].x, weights[1].y, weights[1].z, weights[1].w};
    const auto down = [](uint32_t offset, int rows) { return (offset ^ 16 * rows) + rows * Tile<kRows>::kRowBytes; };
    uint32_t words[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t from = stage.v_address() + down(Tile<kRows>::offset(first_token, column), i);
      if (static_cast<int>(first_token) + i < remaining) ptx::load_shared<4>(words[i], from);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 v = unpack<T>(words[i][j]);
        words[i][j] = pack<T>(v.x * w[2 * j], v.y * w[2 * j + 1]);
      }
      ptx::store_shared<4>(stage.values.address() + down(Tile<kRows>::offset(first_row, column), i), words[i]);
    }
    ptx::fence_async_shared();
  }

  // scores = (dY V') * M
  __device__ __forceinline__ void make_scores(uint32_t turn, Task task) const {
    const Stage& stage = shared_.stages[turn % kStages];
    HeadScalars<R>& head = shared_.heads[turn % kStages];
    const int remaining = work_of(task).remaining;
    shared_.loaded.wait(turn);
    if (R > 1 || __builtin_expect(p_.in.mimo_v || remaining < kTokens, false)) make_values(stage, remaining);
    ptx::sync_threads(kTokenBarrier, kGroupThreads);
    Accumulator products;
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      wgmma::multiply<T>(products, stage.dy.over_rows(i), stage.values.over_columns(i), i > 0);
    wgmma::commit();
    const bool cancels = head.has(head.kCancels);
    wgmma::wait<0>();
    wgmma::pin(products);
    write_scores<T>(shared_.scores[turn % 2], products, stage.own_products, !cancels, head, at_);
    ptx::fence_async_shared();
    shared_.scores_ready[turn].arrive_warp();
  }

  const GradientParams& p_;
  Memory<R>& shared_;
  const Place at_;
  const int heads_ = uniform(shared_.works[0].heads);
};

}  // namespace mamba3::hopper::gradient
