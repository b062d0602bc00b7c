// The portable gradient kernel: a block takes one panel of one tile through a chunk of heads, and keeps their sum of dq
// and of dk in registers.
//
// The sweeps have recorded S and dS for every tile, and dY is staged, so tiles are independent. With the mask M,
//
//   scores = (dY V') * M        dQ = from_start dY S + scores K        dK = to_end V dS + scores' Q
//
// and dq, dk are those turned back by the head's own phases. Every other gradient is a sum over N, to which each panel
// adds its part. Products leave their results in shared memory, where one half of the block takes dQ and the other dK.
#pragma once

#include "mamba3/portable/gradient_times.cuh"

namespace mamba3::portable {

template <class T>
class Gradient {
 public:
  __device__ __forceinline__ explicit Gradient(const GradientParams& p) : p_(p) {}

  __device__ __forceinline__ void run() {
    shared_.clock.scalars.clear();
    start_head(0);
#pragma unroll 1
    for (int step = 0; step < heads_; ++step) {
      keep_time(step);
      {
        Accumulator paths;
        multiply_states(step, paths);
        make_operands(step, paths);
        __syncthreads();
        sum_pairs(paths);
      }
      weigh_state_products();
      multiply_scores();
      PhaseClock<T> clock(p_.tiling);
      if (has_phases()) clock.fetch(p_.shape, cursors_, at(step), panel_);
      turn_back(step);
      finish_head(step, clock);
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }
    if (p_.buffers.key_sums) write_key_sums();
  }

  __device__ __forceinline__ void clear_bias_sums() const {
#pragma unroll 1
    for (int step = 0; p_.buffers.bias_sums && step < heads_; ++step) {
      write_bias_sums(step, [](int) { return 0.f; });
    }
  }

 private:
  using Memory = GradientMemory<T>;

  __device__ __forceinline__ Step at(uint32_t step) const { return {step, remaining_}; }
  __device__ __forceinline__ bool has_angles() const { return kBlockAngles * panel_ < p_.shape.angles; }
  __device__ __forceinline__ bool has_phases() const { return has_angles() && PhaseClock<T>(p_.tiling).has_tokens(); }
  __device__ __forceinline__ bool has_rows() const { return quad_row_.rank < p_.shape.rank; }

  __device__ __forceinline__ void fill_slice(int step, int slice) const {
    stripe_.fill_channels(shared_.in.dy, shared_.dy_cursor, at(step), p_.shape.rank, slice);
    stripe_.fill_channels(shared_.in.values, shared_.v_cursor, at(step), p_.shape.rank, slice);
    const T* record = cursors_.states.at<T>(step, slice * p_.tiling.panels + panel_);
    stripe_.restore(shared_.in.states[0], record), stripe_.restore(shared_.in.states[1], record + kChannels * kColumns);
  }

  __device__ __forceinline__ void fill_both_keys() const {
    fill_keys(shared_.keys(side_), key_stripe_, cursors_.keys[side_], at(0), p_.shape, p_.options.interleaved, panel_);
  }

  __device__ __forceinline__ void start_head(int step) {
    fill_slice(step, 0);
    if (Memory::kKeysHaveOwnPlace) fill_both_keys();
  }

  // Calls the next head's inputs into L2.
  __device__ __forceinline__ void prefetch(int step) const {
    if (step == heads_) return;
    StepClock<T>::prefetch(cursors_, at(step), tokens_);
    stripe_.prefetch<T>(shared_.dy_cursor, at(step), p_.shape.rank);
    stripe_.prefetch<T>(shared_.v_cursor, at(step), 1);
    ptx::prefetch(cursors_.states.at<T>(step, panel_) + threadIdx.x * (2 * kChannels * kColumns / kThreads));
    if (threadIdx.x < 32 && has_angles()) ptx::prefetch(recorded_phase(step));
  }

  __device__ __forceinline__ const Phase* recorded_phase(int step) const {
    return cursors_.phases.at<Phase>(step, panel_, threadIdx.x % 32);
  }

  __device__ __forceinline__ void keep_time(int step) {
    StepClock<T> steps;
    steps.fetch(cursors_, at(step), tokens_);
    PhaseClock<T> phases(p_.tiling);
    typename PhaseClock<T>::Sums phase_sums{};
    Phase start = 0;
    if (has_phases()) {
      start = *recorded_phase(step);
      phases.fetch(p_.shape, cursors_, at(step), panel_);
      phase_sums = phases.sum(p_.in, p_.options, shared_.clock);
    }
    const auto step_sums = steps.sum(p_.in, shared_.clock);
    __syncthreads();
    prefetch(step + 1);
    StepClock<T>::write(step_sums, tokens_, p_.shape.rank, shared_.clock);
    if (has_phases()) phases.write(phase_sums, start, p_.options.interleaved, shared_.clock);
  }

  // The sums over P. Leaves dY S and V dS in shared memory.
  __device__ __forceinline__ void multiply_states(int step, Accumulator& yv) const {
    Accumulator dq, dk;
#pragma unroll 1
    for (int slice = 0;;) {
      ptx::wait_for_copies();
      if (p_.in.mimo_v && stripe_.row.rank < p_.shape.rank) {
        const float* mimo_v =
            cursors_.channel_weights.at<float>(step, Weights::kMimoV, stripe_.row.rank) + kChannels * slice;
        project_values(shared_.in.values, stripe_, mimo_v, [](int, const float*) {});
      }
      __syncthreads();
      if (side_ == kQuerySide) contract_states(slice == 0);
      multiply<kOverColumns>(p_.options.tf32, shared_.in.dy, into<kOverColumns>(yv, shared_.in.values),
                             into<kOverRows>(dq, shared_.in.states[0]));
      multiply<kOverColumns>(p_.options.tf32, shared_.in.values, into<kOverRows>(dk, shared_.in.states[1]));
      __syncthreads();
      if (++slice == p_.tiling.slices) break;
      fill_slice(step, slice);
    }
    dq.store(shared_.dx[kQuerySide]), dk.store(shared_.dx[kKeySide]);
  }

  // Sums the crosses over the warp's rows, into its part of edge_cross.
  __device__ __forceinline__ void add_to_edge(float (&crosses)[4], bool is_first) const {
    float* to = &shared_.edge_cross[threadIdx.x / 32][Quad::first_column()];
    float before[4] = {};
    if (!is_first && threadIdx.x % 32 < 8) load_four(before, to);
#pragma unroll
    for (int k = 0; k < 4; ++k) crosses[k] = lane_sum<8, 16>(crosses[k]) + before[k];
    if (threadIdx.x % 32 < 8) store_four(to, crosses);
  }

  __device__ __forceinline__ void contract_states(bool is_first) const {
    const float decay = shared_.clock.scalars.from_start[tokens_ - 1];
    float dot = 0, crosses[4] = {};
    with_pairing(has_angles(), p_.options, [&]<Pairing kPairing>() {
#pragma unroll 1
      for (int row = quad_row_.index; row < quad_row_.index + 4; ++row) {
        const Quad state = Quad::load(shared_.in.states[0].at[row]), adjoint = Quad::load(shared_.in.states[1].at[row]);
        dot += state.dot(adjoint);
        state.add_crosses<kPairing>(crosses, adjoint, -decay);
      }
    });
    if (has_angles()) add_to_edge(crosses, is_first);
    dot = decay * warp_sum(dot);
    float& total = shared_.edge_dot[threadIdx.x / 32];
    if (threadIdx.x % 32 == 0) total = is_first ? dot : total + dot;
  }

  // Q, K and the scores. Turns dY V' into the same as the scores, without w and gamma.
  __device__ __forceinline__ void make_operands(int step, Accumulator& paths) const {
    if (!Memory::kKeysHaveOwnPlace) fill_both_keys();
    Accumulator scores;
    for_each_of_mask<T, false>(shared_.clock.scalars, tokens_, [&](int i, int j, const MaskElement& element) {
      scores(i, j) = paths(i, j) * element.full;
      paths(i, j) *= element.unweighted;
    });
    scores.store(shared_.scores);
    if (!Memory::kKeysHaveOwnPlace) {
      ptx::wait_for_copies();
      __syncwarp();  // a warp has filled its own rows
    }
    if (has_rows()) {
      const float* biases = cursors_.biases.at<float>(step, side_, quad_row_.rank);
      rotate_keys(shared_.keys(side_), quad_row_, biases, has_angles(), p_.options, shared_.clock);
    }
  }

  // Sums (Q K') * paths along rows and columns, in float32 so that the two cancel where they should.
  __device__ __forceinline__ void sum_pairs(const Accumulator& paths) const {
    Accumulator qk;
    multiply<kOverColumns>(p_.options.tf32, shared_.keys(kQuerySide), into<kOverColumns>(qk, shared_.keys(kKeySide)));
    const Moment* moments = shared_.clock.scalars.moments;
    float rows[4] = {}, columns[4] = {}, same[4] = {};
    Accumulator::for_each([&](int i, int j) {
      const Moment& key = moments[Accumulator::column(j)];
      const float pair = qk(i, j) * paths(i, j);
      if (key.token == moments[Accumulator::row(i)].token) {
        same[j] += pair;
      } else {
        columns[j] += pair, rows[i] = fmaf(pair, key.w, rows[i]);
      }
    });
    const unsigned lane = threadIdx.x % 32;
    reduce_scatter<4, 2, 1>(rows, lane), reduce_scatter<4>(columns, lane), reduce_scatter<4>(same, lane);
    shared_.row_flow()[warp_column() / 16][Accumulator::row(lane % 4)] = rows[0];
    (lane & 4 ? shared_.column_same : shared_.column_flow)[warp_row() / 32][Accumulator::column(lane / 8)] =
        lane & 4 ? same[0] : columns[0];
  }

  // Takes what the gradients along time need of dY S and V dS.
  __device__ __forceinline__ void weigh_state_products() const {
    const bool needs_crosses = side_ == kQuerySide && has_angles();
    float dots[4], crosses[4] = {};
    with_pairing(needs_crosses, p_.options, [&]<Pairing kPairing>() {
#pragma unroll
      for (int down = 0; down < 4; ++down) {
        const int row = quad_row_.index + down;
        const Quad x = Quad::load(shared_.keys(side_).at[row]), dx = Quad::load(shared_.dx[side_].at[row]);
        dots[down] = x.dot(dx);
        x.add_crosses<kPairing>(crosses, dx, shared_.clock.scalars.from_start[row]);
      }
    });
    reduce_scatter<4, 4, 1>(dots, threadIdx.x);
    if (threadIdx.x % 2 == 0) shared_.state_dots[side_][quad_row_.index + threadIdx.x % 8 / 2] = dots[0];
    if (needs_crosses) add_to_edge(crosses, false);
  }

  // Completes dQ and dK. Both use the same rounded scores, so that their crosses cancel exactly.
  __device__ __forceinline__ void multiply_scores() const {
    const RowScalars& scalars = shared_.clock.scalars;
    Accumulator dx[2] = {Accumulator::load(shared_.dx[kQuerySide]), Accumulator::load(shared_.dx[kKeySide])};
    Accumulator::for_each([&](int i, int j) {
      dx[kQuerySide](i, j) *= scalars.from_start[Accumulator::row(i)];
      dx[kKeySide](i, j) *= scalars.to_end[Accumulator::row(i)];
    });
    multiply<kOverColumns>(p_.options.tf32, shared_.scores, into<kOverRows>(dx[kQuerySide], shared_.keys(kKeySide)));
    multiply<kOverRows>(p_.options.tf32, shared_.scores, into<kOverRows>(dx[kKeySide], shared_.keys(kQuerySide)));
    __syncthreads();
    dx[kQuerySide].store(shared_.dx[kQuerySide]), dx[kKeySide].store(shared_.dx[kKeySide]);
    __syncthreads();
  }

  // The returned state holds the last token's K. The binding has made its gradient compact and float32. The edges
  // kernel has taken its part of the crosses.
  __device__ __forceinline__ void add_final_key(int step, Quad& bias) {
    const int own = remaining_ - 1 - static_cast<int>(quad_row_.token);
    if (own < 0 || own >= 4) return;
    const float* from = p_.dfinal.k.at<float>(work_.sequence, quad_row_.rank, work_.first_head + step);
    Quad dk;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const PanelColumn column(p_.shape, p_.options.interleaved, panel_, Quad::column(i / 4 * 4));
      dk.x[i] = i % 4 < column.remaining ? from[column.index + i % 4] : 0;
    }
    with_pairing(has_angles(), p_.options,
                 [&]<Pairing kPairing>() { dk.turn<kPairing>(shared_.clock.turns[remaining_ - 1], -1); });
    bias += dk;
#pragma unroll
    for (int i = 0; i < 32; ++i) sums_[i / 8].x[i % 8] += i / 8 == own ? dk.x[i % 8] : 0.f;
  }

  __device__ __forceinline__ void turn_back(int step) {
    if (!has_rows()) return;
    Quad bias{};
    with_pairing(has_angles(), p_.options, [&]<Pairing kPairing>() {
#pragma unroll
      for (int down = 0; down < 4; ++down) {
        float* row = shared_.dx[side_].at[quad_row_.index + down];
        Quad dx = Quad::load(row);
        if constexpr (kPairing != kUnturned) {
          float crosses[4] = {};
          Quad::load(shared_.keys(side_).at[quad_row_.index + down]).template add_crosses<kPairing>(crosses, dx, 1);
          dx.turn<kPairing>(shared_.clock.turns[quad_row_.token + down], -1);
          store_four(row + Quad::first_column(), crosses);
        }
        sums_[down] += dx, bias += dx;
      }
    });
    if (p_.dfinal.k && side_ == kKeySide) [[unlikely]] {
      add_final_key(step, bias);
    }
    bias.store(shared_.late.bias[side_][quad_row_.index / 4]);
  }

  // A thread has one column of one side, at every other rank. `sum_of` takes the rank.
  template <class SumOf>
  __device__ __forceinline__ void write_bias_sums(int step, SumOf sum_of) const {
    const Shape& shape = p_.shape;
    const PanelColumn column(shape, p_.options.interleaved, panel_, threadIdx.x % kColumns);
#pragma unroll 1
    for (int r = threadIdx.x / kColumns % 2; r < shape.rank && column.remaining > 0; r += 2) {
      shared_.bias_sums.template at<float>(step, side_, r)[column.index] = sum_of(r);
    }
  }

  __device__ __forceinline__ void finish_head(int step, const PhaseClock<T>& clock) {
    __syncthreads();
    const StepGradients<T> steps(p_, step);
    PhaseGradients<T> phases;
    if (has_phases()) phases.sum(p_, clock, step);
    __syncthreads();
    if (step + 1 < heads_) start_head(step + 1);
    steps.finish(p_, step);
    if (has_phases()) phases.finish(p_, clock, step);
    if (!p_.buffers.bias_sums) return;
    write_bias_sums(step, [&](int r) {
      float sum = 0;
#pragma unroll 4
      for (int i = 0; i < tokens_ / 4; ++i)
        sum += shared_.late.bias[side_][r * tokens_ / 4 + i][threadIdx.x % kColumns];
      return sum;
    });
  }

  __device__ __forceinline__ void write_key_sums() const {
    const Shape& shape = p_.shape;
    const int64_t line = (work_.part / p_.schedule.layers * 2 + side_) * shape.batch + work_.row;
    const int64_t token_floats = shape.rank * padded_columns(shape);
    float* to = p_.buffers.key_sums + (line * shape.seqlen + work_.token + quad_row_.token) * token_floats +
                quad_row_.rank * padded_columns(shape);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const PanelColumn column(shape, p_.options.interleaved, panel_, Quad::column(i));
#pragma unroll
      for (int down = 0; down < 4; ++down) {
        if (has_rows() && column.remaining > 0 && static_cast<int>(quad_row_.token) + down < remaining_) {
          to[down * token_floats + column.index] = sums_[down].x[i];
        }
      }
    }
  }

  const GradientParams& p_;
  Memory& shared_ = Memory::get();
  const TileWork& work_ = shared_.work;
  const int panel_ = uniform(work_.layer), heads_ = uniform(work_.heads), remaining_ = uniform(work_.remaining);
  const Cursors& cursors_ = shared_.cursors;
  const int& tokens_ = p_.tiling.tokens;
  const Stripe stripe_{p_.tiling};
  const KeyStripe key_stripe_{p_.tiling};
  const TileRow quad_row_ = key_stripe_.row;
  const unsigned side_ = uniform(block_half());
  Quad sums_[4] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    gradient_kernel(const __grid_constant__ GradientParams p) {
  auto& shared = GradientMemory<T>::get();
  if (threadIdx.x == 0) shared.work = find_tile(p, p.tiling.tokens), shared.set_cursors(p);
  __syncthreads();
  Gradient<T> gradient(p);
  if (uniform(shared.work.remaining) > 0) {
    gradient.run();
  } else {
    gradient.clear_bias_sums();
  }
}

template <DType kDType>
const void* gradient_kernel_for() {
  return reinterpret_cast<const void*>(gradient_kernel<TypeOf<kDType>>);
}

}  // namespace mamba3::portable
