// The role of the gradient kernel that works per token. It makes the panels' operands, and differentiates the scalars
// and the angles from the sums that they leave.
#pragma once

#include "mamba3/hopper/gradient_layout.cuh"
#include "mamba3/hopper/mask.cuh"
#include "mamba3/scan/factors.cuh"

namespace mamba3::hopper::gradient {

template <class T, int R>
class TokenRole {
 public:
  __device__ __forceinline__ TokenRole(const GradientParams& p, Memory<R>& shared, const Place& at)
      : p_(p), shared_(shared), at_(at) {}

  // One loop from the first scores to the last gradient, so that the code of each part is there once.
  __device__ __forceinline__ void run() const {
    const int turns = uniform(shared_.tiles) * heads_;
    if (turns == 0) return;
    for (auto& scores : shared_.scores) clear(scores, fragment_);
    shared_.drates.clear(at_);
    Task finished{}, prepared{};
#pragma unroll 1
    for (int turn = 0; turn <= turns; ++turn) {
      turn < turns ? prepare(turn, prepared) : sync();  // `prepare` has one too
      if (turn > 0) {
        shared_.panels_done.wait(turn - 1);
        if (is_turned_) add_angles(turn - 1, finished), sync();
        write_step_gradients(p_, head_of(turn - 1, finished), shared_.sums[(turn - 1u) % 2], shared_.dsteps, at_);
        __syncwarp();
      }
      finished = prepared, prepared = prepared.next(heads_);
    }
  }

 private:
  using C = fragments::Columns<R>;
  static constexpr int kTokens = Memory<R>::kTokens, kStages = Memory<R>::kStages;
  // A warp takes ten cycles for an instruction here, so jobs for one warp go to different ones: the first write the
  // gradients of the scalars while the last take the units.
  static constexpr int kFirstUnitWarp = kTokens > 32 ? 2 : 3;

  __device__ __forceinline__ Head<R> head_of(uint32_t turn, Task task) const {
    return {shared_.works[task.tile], task.step, shared_.heads[turn % 4]};
  }

  __device__ __forceinline__ fragments::OwnRows<R>& rates_of(uint32_t turn, Task task) const {
    return shared_.rates[(angles_.has_own_angles() ? turn : task.tile) % 2];
  }

  // Made afresh, or what follows from it would stay in registers.
  __device__ __forceinline__ hopper::Place group_place() const {
    const uint32_t thread = ptx::opaque(at_.thread), lane = thread % 32;
    return {thread, at_.warp, lane, lane / 4, lane % 4};
  }

  __device__ __forceinline__ void sync() const { ptx::sync_threads(kTokenBarrier, kGroupThreads); }

  // V = v mimo_v, and zero past the end. A thread has eight channels of four rows of one rank.
  __device__ __forceinline__ void make_values(uint32_t stage, int remaining) const {
    const uint32_t thread = ptx::opaque(at_.thread);  // or the addresses would stay in registers
    const uint32_t column = thread % 8 * 8, first_row = thread / 8 * 4, first_token = first_row % kTokens;
    const float4* weights =
        reinterpret_cast<const float4*>(&shared_.weights[stage].mimo_v[first_row / kTokens][column]);
    const float w[8] = {weights[0].x, weights[0].y, weights[0].z, weights[0].w,
                        weights[1].x, weights[1].y, weights[1].z, weights[1].w};
    const auto down = [](uint32_t offset, int rows) { return (offset ^ 16 * rows) + rows * Tile<kRows>::kRowBytes; };
    uint32_t words[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t from = shared_.values[stage].raw_address() + down(Tile<kRows>::offset(first_token, column), i);
      if (static_cast<int>(first_token) + i < remaining) ptx::load_shared<4>(words[i], from);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        uint32_t& word = words[i][j];
        if constexpr (std::is_same_v<T, bf16>) {
          // The weight comes in two parts, for two instructions in place of five. float16 would lose the small one.
          const uint32_t small_part = multiply_pairs<T>(word, __float_as_uint(w[2 * j + 1]));
          word = scan::add_factored<T>(small_part, __uint_as_float(word), w[2 * j]);
        } else {
          word = pack<T>(unpack<T>(word).x * w[2 * j], unpack<T>(word).y * w[2 * j + 1]);
        }
      }
      ptx::store_shared<4>(shared_.values[stage].tile.address() + down(Tile<kRows>::offset(first_row, column), i),
                           words[i]);
    }
    ptx::fence_async_shared();
  }

  __device__ __forceinline__ void take_units(HeadScalars<R>& head, int remaining) const {
    Scalars<kTokens>& scalars = head.scalars;
    const int token = at_.thread - 32 * kFirstUnitWarp, own = token % kTokens;
    float w = scalars.w[own], gamma = scalars.gamma[own];
    const float decay = ptx::exp2(scalars.cs[kTokens - 1] - scalars.cs[own]);
    fragments::take_unit<T>(w, gamma, token, remaining, head);
    __syncwarp();
    if (token < kTokens) scalars.w[own] = w, scalars.gamma[own] = gamma, scalars.to_end[own] = decay * w;
  }

  __device__ __forceinline__ void make_turns(uint32_t turn, Task task) const {
    const float start = shared_.phases[turn % 2][at_.thread / 4];
    const fragments::Phases<R> phases = angles_.make_phases(head_of(turn, task), start, rates_of(turn, task));
    Turns<R> turns;
#pragma unroll
    for (int own = 0; own < C::kOwn; ++own) {
      const float2 exact = phases[C::index(0, own)];
      turns.pairs[own] = __uint_as_float(pack<f16>(exact.x, exact.y));
    }
    shared_.angles[turn % 2].turns_then_crosses.put(turns.pairs, at_);
  }

  // scores = (dY V') * M
  __device__ __forceinline__ void make_scores(uint32_t turn) const {
    const uint32_t stage = turn % kStages;
    HeadScalars<R>& head = shared_.heads[turn % 4];
    Accumulator products;
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      wgmma::multiply<T>(products, shared_.dy[stage].over_rows(i), shared_.values[stage].tile.over_columns(i), i > 0);
    }
    wgmma::commit();
    const hopper::Place at = group_place();
    const Mask<kTokens> mask(head.scalars, at);
    wgmma::wait<0>();
    wgmma::pin(products);
    float own[2] = {}, own_scores[2] = {};
    const auto visit = [&](int first, uint32_t index, const MaskBlock& block, const auto& values) {
      store_masked<T>(shared_.scores[turn % 2], fragment_, first + index, block, values);
      if (!block.is_diagonal) return;
      mask.for_each_own(first, values, [&](int rank, int half, float product) {
        const float of_keys = shared_.own_products[turn % 2][at.thread / 4].of[rank][half];
        const float score = unpack<T>(pack<T>(0, product * mask.gamma(half))).y;  // as the panels have it
        own[half] = fmaf(product, of_keys, own[half]), own_scores[half] = fmaf(score, of_keys, own_scores[half]);
      });
    };
    mask.for_each_block(visit, products);
    const bool is_taken_off = head.has(head.kCancels);  // by the panels
    if (!mask.has_own()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      head.own[mask.row(half)] = own[half];
      head.own_scores[mask.row(half)] = is_taken_off ? 0 : own_scores[half];
    }
  }

  __device__ __forceinline__ void prepare(uint32_t turn, Task task) const {
    const int remaining = shared_.works[task.tile].remaining;
    shared_.loaded.wait(turn);
    if (R > 1 || __builtin_expect(p_.in.mimo_v || remaining < kTokens, false)) make_values(turn % kStages, remaining);
    if (at_.warp >= kFirstUnitWarp) take_units(shared_.heads[turn % 4], remaining);
    if (is_turned_) make_turns(turn, task);
    sync();
    make_scores(turn);
    ptx::fence_async_shared();
    if (at_.warp == 0) shared_.states_loaded.wait(turn);
    shared_.scores_ready[turn].arrive_warp();
  }

  __device__ __forceinline__ void add_angles(uint32_t turn, Task task) const {
    const auto& from = shared_.angles[turn % 2];
    alignas(16) float crosses[C::kOwn];
    from.turns_then_crosses.get(crosses, at_);
    angles_.add(head_of(turn, task), from.turning[at_.thread], crosses, rates_of(turn, task), shared_.drates,
                shared_.dsteps);
  }

  const GradientParams& p_;
  Memory<R>& shared_;
  const Place& at_;
  const uint32_t fragment_ = Tile<kRows>::fragment(group_place());
  const int heads_ = uniform(shared_.works[0].heads);
  const bool is_turned_ = uniform(shared_.works[0].is_turned);
  const fragments::PhaseGradients<T, R> angles_{p_, at_};
};

}  // namespace mamba3::hopper::gradient
