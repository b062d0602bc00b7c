// The portable sweep: one block walks the tiles of one segment of one strand, with the state in registers.
//
// With Q and K biased and rotated, V = v mimo_v, the scalars of clock.cuh and the mask M, a tile going forward is
//
//   Y  = from_start (Q S') + ((Q K') * M) V + D V              S  <- decay S  + (to_end V)' K
//
// and going backward it is the mirror image, so the same code serves:
//
//   dV = to_end (K dS') + ((K Q') * M') dY + D dY              dS <- decay dS + (from_start dY)' Q
//
// N passes through shared memory a panel at a time, so that neither the memory nor the code depends on it. All eight
// warps do each step together, and a second block on the SM fills the waits.
#pragma once

#include "mamba3/portable/sweep_boundary.cuh"
#include "mamba3/portable/sweep_ending.cuh"

namespace mamba3::portable {

template <class T, int kPanels>
class Sweep {
 public:
  __device__ __forceinline__ explicit Sweep(const SweepParams& p) : p_(p) {}

  // Without the __syncwarp calls, ptxas takes the loops for divergent and keeps their counters in ordinary registers.
  __device__ __forceinline__ void run() {
    shared_.clock.scalars.clear();
    for (auto& sums : shared_.dmimo_v) sums[threadIdx.x] = 0;
    SweepBoundary<T>(p_).read(state_);
    __syncthreads();
    Step step{0, static_cast<int>(uniform(step_count_ > 0 ? work_.sequence.end - first_token_of(p_, work_) : 0))};
    if (kStages == 2) fill_keys_of(step, 0, 0);
    fetch(step);
    CheckpointSteps<true> checkpoints(p_, work_);
    __syncwarp();
#pragma unroll 1
    for (; step.remaining > 0; step = after(step)) {
      if (checkpoints.is_due(step.index)) [[unlikely]] {
        SweepBoundary<T>(p_).write_checkpoint(state_, checkpoints.take(p_, work_));
        __syncwarp();
      }
      Accumulator y, scores;
      prefetch(after(step));
      keep_time(step);
#pragma unroll 1
      for (int panel = 0;;) {
        make_operands(step, panel);
        multiply_panel(step, panel, y, scores);
        __syncwarp();
        if (++panel == p_.tiling.panels) break;
        keep_later_phases(step, panel);
        __syncwarp();
      }
      if (!is_summary_) finish_tile(step, y, scores);
      fetch(after(step));
      if (!is_summary_) end_tile(step);
      __syncwarp();
    }
    ptx::wait_for_copies();
    if (sums_mimo_v() && !is_summary_) ending_.write_mimo_v();
    SweepBoundary<T>(p_).write(state_);
  }

 private:
  static constexpr int kStages = SweepMemory<T>::kStages;

  // Past the last step it is empty, so that fetching ahead needs no special case.
  __device__ __forceinline__ Step after(Step step) const {
    const int remaining = step.remaining + (is_adjoint() ? tokens_ : -tokens_);
    return {step.index + 1, step.index + 1 < step_count_ ? remaining : 0};
  }

  __device__ __forceinline__ bool is_adjoint() const { return goes_backwards(p_); }

  __device__ __forceinline__ Phase* recorded_phase(Step step, int block) const {
    return cursors_.phases.at<Phase>(step.index, block, threadIdx.x % 32);
  }

  __device__ __forceinline__ bool has_angles(int panel) const { return kBlockAngles * panel < p_.shape.angles; }
  __device__ __forceinline__ bool sums_mimo_v() const { return is_adjoint() && p_.sums.mimo_v; }
  __device__ __forceinline__ auto& stage() const { return shared_.stages[stage_]; }

  __device__ __forceinline__ void fill_keys_of(Step step, int panel, int stage) const {
    if (role_ == kReaders && is_summary_) return;
    fill_keys(shared_.stages[stage].keys[role_], key_stripe_, cursors_.keys[role_], step, p_.shape,
              p_.options.interleaved, panel);
  }

  __device__ __forceinline__ void fetch_phases(Step step, int block) {
    phases_.fetch(p_.shape, cursors_, step, block);
    recorded_ = is_adjoint() && has_angles(block) && step.remaining > 0 ? *recorded_phase(step, block) : 0;
  }

  // Starts the loads that a tile needs first.
  __device__ __forceinline__ void fetch(Step step) {
    stripe_.fill_channels(shared_.values, shared_.values_cursor(), step, p_.shape.rank);
    steps_.fetch(cursors_, step, tokens_);
    fetch_phases(step, 0);
  }

  // Those loads have less time than a trip to DRAM takes, so they are called into L2 a tile ahead.
  __device__ __forceinline__ void prefetch(Step step) const {
    static_assert(kThreads == 4 * kRows && kRows == 64,
                  "a thread for each row of three inputs, and the rest for scalars");
    const unsigned thread = ptx::opaque(threadIdx.x);
    const Lookahead& own = shared_.lookaheads[thread < 3 * kRows ? thread / kRows : min(thread / 16 - 9, 5u)];
    const TileRow row(thread * own.row_step % kRows, p_.tiling);
    const int count = row.rank < own.ranks ? min(own.count, step.remaining - static_cast<int>(row.token)) : 0;
    const char* first = own.cursor.at(step.index, row.token, row.rank);
#pragma unroll
    for (int i = 0; i < kChannels * sizeof(T) / Lookahead::kSector; ++i) {
      if (i < count) ptx::prefetch(ptx::displace(first, own.pitch, i));
    }
  }

  // Waits for all warps.
  __device__ __forceinline__ void make_turns(Step step, int block) {
    if (!has_angles(block)) {
      __syncthreads();
      return;
    }
    typename PhaseClock<T>::Sums sums{};
    if (phases_.has_tokens()) sums = phases_.sum(p_.in, p_.options, shared_.clock);
    Phase& carried = shared_.phases[block][threadIdx.x % 32];
    const Phase start = is_adjoint() ? recorded_ : carried;
    poison_ += sums.poison;
    __syncthreads();
    if (!phases_.has_tokens()) return;
    const Phase end = phases_.write(sums, start, p_.options.interleaved, shared_.clock);
    if (!phases_.has_last_token()) return;
    carried = end;
    if (p_.pass == Pass::kReplay && !is_summary_) *recorded_phase(step, block) = start;
  }

  __device__ __forceinline__ void keep_time(Step step) {
    const auto sums = steps_.sum(p_.in, shared_.clock);
    __syncwarp();
    make_turns(step, 0);
    StepClock<T>::write(sums, tokens_, p_.shape.rank, shared_.clock);
    if (is_summary_ && threadIdx.x == 0) {
      const float2* totals = shared_.clock.decay_totals;
      shared_.decay_sum += (totals[0].x + totals[1].x) + (totals[0].y + totals[1].y);
    }
  }

  __device__ __forceinline__ void keep_later_phases(Step step, int panel) {
    if (has_angles(panel)) [[unlikely]] {
      fetch_phases(step, panel);
      make_turns(step, panel);
    } else if (kStages == 1) {
      __syncthreads();  // the keys are free
    }
  }

  __device__ __forceinline__ void make_operands(Step step, int panel) {
    if (kStages == 1) fill_keys_of(step, panel, 0);
    ptx::wait_for_copies();
    __syncthreads();  // the keys, the values and the clock are there, and the last products are done
    if (kStages == 2) {
      stage_ ^= 1;
      const bool is_last = panel + 1 == p_.tiling.panels;
      fill_keys_of(is_last ? after(step) : step, is_last ? 0 : panel + 1, stage_ ^ 1);
    }
    if (!is_summary_) with_panel(state_, panel, [&](const Accumulator& state) { state.store(shared_.state); });
    if (panel == 0) make_values();
    if (const TileRow& row = key_stripe_.row; row.rank < p_.shape.rank && (role_ == kWriters || !is_summary_)) {
      const int side = (role_ == kWriters) == is_adjoint() ? kQuerySide : kKeySide;
      const float* biases = cursors_.biases.at<float>(0, side, row.rank) + kColumns * panel;
      rotate_keys(stage().keys[role_], row, biases, has_angles(panel), p_.options, shared_.clock);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void make_values() const {
    const RowScalars& scalars = shared_.clock.scalars;
    const float* factors = is_adjoint() ? scalars.from_start : scalars.to_end;
    const bool projects = p_.in.mimo_v && !is_adjoint() && stripe_.row.rank < p_.shape.rank;
    const float* mimo_v = cursors_.channel_weights.at<float>(0, Weights::kMimoV, stripe_.row.rank);
    project_values(shared_.values, stripe_, projects ? mimo_v : nullptr, [&](int row, float (&x)[8]) {
      const float factor = factors[row];
#pragma unroll
      for (float& element : x) element *= factor;
      store_eight(&shared_.weighted.at[row][Stripe::column()], x);
    });
  }

  __device__ __forceinline__ void multiply_panel(Step step, int panel, Accumulator& y, Accumulator& scores) {
    const Panel<T>* keys = stage().keys;
    const bool tf32 = p_.options.tf32;
    // Tensor cores round towards zero, which would wear a long-lived state down. So they sum only one tile's part.
    Accumulator update;
    multiply<kOverRows>(tf32, shared_.weighted, into<kOverRows>(update, keys[kWriters]));
    const float decay = shared_.clock.scalars.from_start[tokens_ - 1] + poison_;
    with_panel(state_, panel, [&](Accumulator& state) {
      Accumulator::for_each([&](int i, int j) { state(i, j) = fmaf(state(i, j), decay, update(i, j)); });
    });
    if (is_summary_) return;
    multiply<kOverColumns>(tf32, keys[kReaders], into<kOverColumns>(y, shared_.state),
                           into<kOverColumns>(scores, keys[kWriters]));

    if (p_.records.with_states) stripe_.record(cursors_.states.at<T>(step.index, panel, is_adjoint()), shared_.state);
    if (step.remaining <= tokens_ && p_.boundary.final.k && work_.slice == 0) [[unlikely]] {
      SweepBoundary<T>(p_).write_key(keys[kWriters], panel, step.remaining - 1, tokens_);
    }
  }

  // Leaves the result in shared memory.
  __device__ __forceinline__ void finish_tile(Step step, Accumulator& y, Accumulator& scores) const {
    const RowScalars& scalars = shared_.clock.scalars;
    const float* skip = cursors_.channel_weights.at<float>(0, Weights::kSkip) + Accumulator::column(0);
    const float2 skips[2] = {load_pair(skip), load_pair(skip + 8)};
    __syncthreads();  // the panels' products are done
    if (p_.extra.rows) stripe_.fill_channels(shared_.weighted, shared_.extra_cursor(), step, 1);
    const auto mask = [&](int i, int j, const MaskElement& element) { scores(i, j) *= element.full; };
    is_adjoint() ? for_each_of_mask<T, true>(scalars, tokens_, mask)
                 : for_each_of_mask<T, false>(scalars, tokens_, mask);
    scores.store(shared_.state);

    const float* factors = is_adjoint() ? scalars.to_end : scalars.from_start;
    const Accumulator values = Accumulator::load(shared_.values);
    Accumulator::for_each([&](int i, int j) {
      // As the product below rounds it. Where the two nearly cancel, a norm would magnify any difference.
      const float value = kIsWide<T> && p_.options.tf32 ? ptx::round_to_tf32(values(i, j)) : values(i, j);
      const float own = (j % 2 ? skips[j / 2].y : skips[j / 2].x) * value;
      y(i, j) = fmaf(y(i, j), factors[Accumulator::row(i)] + poison_, own);
    });
    __syncthreads();
    multiply<kOverColumns>(p_.options.tf32, shared_.state, into<kOverRows>(y, shared_.values));
    y.store(stage().result);
    ptx::wait_for_copies();
    __syncthreads();
  }

  __device__ __forceinline__ void end_tile(Step step) {
    ending_.write(stage().result, stripe_, step);
    if (sums_mimo_v()) ending_.add_mimo_v(stage().result);
  }

  const SweepParams& p_;
  SweepMemory<T>& shared_ = SweepMemory<T>::held();
  const Work& work_ = shared_.work;
  const bool is_summary_ = uniform(work_.summary);
  const uint32_t step_count_ = uniform(work_.steps);
  const Cursors& cursors_ = shared_.cursors;
  const int& tokens_ = p_.tiling.tokens;
  const Stripe stripe_{p_.tiling};
  const KeyStripe key_stripe_{p_.tiling};
  const unsigned role_ = uniform(block_half());
  Accumulator state_[kPanels];
  StepClock<T> steps_;
  PhaseClock<T> phases_{p_.tiling};
  SweepEnding<T> ending_{p_, shared_};
  Phase recorded_;
  int stage_ = kStages - 1;
  float poison_ = 0;
};

template <class T, int kPanels>
constexpr int kSweepBlocksPerSm = kPanels <= 2 ? kResidentBlocks<T> : 1;

template <class T, int kPanels>
__global__ void __launch_bounds__(kThreads, (kSweepBlocksPerSm<T, kPanels>))
    sweep_kernel(const __grid_constant__ SweepParams p) {
  constexpr int kRegisters = ptx::kRegistersPerSm / (kThreads * kSweepBlocksPerSm<T, kPanels>);
  static_assert((kPanels + 3) * sizeof(Accumulator) / 4 < kRegisters, "the state, y, the scores and an update");
  auto& shared = SweepMemory<T>::get();
  if (threadIdx.x < 32) {
    const Work work = find_work(p, 0, p.tiling.tokens, goes_backwards(p));
    if (threadIdx.x == 0) shared.work = work, shared.decay_sum = 0, shared.set_cursors(p);
  }
  __syncthreads();
  const Task task = Task(uniform(int(shared.work.task)));
  if (task == Task::kZeros) SweepEnding<T>(p, shared).write_zeros();
  if (task == Task::kScan) Sweep<T, kPanels>(p).run();
}

template <DType kDType>
const void* sweep_kernel_for(const SweepParams& p) {
  using T = TypeOf<kDType>;
  if constexpr (kIsWide<T>) {  // in 16 bits, the fragment kernels serve two panels
    if (p.tiling.panels <= 2) return reinterpret_cast<const void*>(sweep_kernel<T, 2>);
  }
  return reinterpret_cast<const void*>(sweep_kernel<T, 4>);
}

}  // namespace mamba3::portable
