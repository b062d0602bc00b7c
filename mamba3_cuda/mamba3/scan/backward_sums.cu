// The first and the last kernel of the backward: one clears the partial sums, and the other adds them up.
#include "common/launch.h"
#include "mamba3/algebra.cuh"
#include "mamba3/scan/backward.h"
#include "mamba3/sequence.cuh"

namespace mamba3::scan {
namespace {

constexpr int kThreads = 512;

constexpr int64_t blocks_for(bool wanted, int64_t threads) { return wanted ? ceil_div<int64_t>(threads, kThreads) : 0; }

constexpr int64_t weight_blocks(const BackwardContext& p) {
  return p.buffers.weights ? p.shape.heads * slices(p.shape) : 0;
}

__global__ void __launch_bounds__(kThreads) opening_kernel(const __grid_constant__ BackwardContext p) {
  ptx::follow_earlier_grids();
  if (blockIdx.x >= weight_blocks(p)) {
    const int64_t first = 4 * ((blockIdx.x - weight_blocks(p)) * kThreads + threadIdx.x);
    if (first < p.buffers.zeroed_count) *reinterpret_cast<float4*>(p.buffers.zeroed + first) = {};
    return;
  }
  const Shape& shape = p.shape;
  const int R = padded_rank(shape), head = blockIdx.x / slices(shape), slice = blockIdx.x % slices(shape);
  float* weights = p.buffers.weights + int64_t{blockIdx.x} * strand_weight_count(R);
  for (int i = threadIdx.x; i < strand_bias_count(R); i += kThreads) {
    const int rank = i / 2 % R, pair = i / 2 / R % kBlockAngles, table = i / R / kColumns;
    const int angle = table / 2 * kBlockAngles + pair;
    const int2 columns = pair_columns(angle, shape.d_state, p.options.interleaved);
    const bool exists = rank < shape.rank && 2 * angle < shape.d_state;
    weights[i] =
        exists ? read_or(0.f, table % 2 ? p.in.k_bias : p.in.q_bias, head, rank, i % 2 ? columns.y : columns.x) : 0;
  }
  for (int i = threadIdx.x; i < R * kChannels; i += kThreads) {
    const int rank = i / kChannels, channel = kChannels * slice + i % kChannels;
    const bool exists = rank < shape.rank && channel < shape.headdim;
    const float weight = exists ? read_or(1.f, p.in.mimo_v, head, rank, channel) : 0;
    float* to = weights + strand_bias_count(R) + i;
    if (shape.dtype != DType::kBFloat16) {
      *to = weight;
      continue;
    }
    bf16* parts = reinterpret_cast<bf16*>(to - i % 2) + i % 2;
    parts[0] = weight, parts[2] = weight - float(bf16(weight));
  }
}

// Tokens outside all packed sequences have no sums, and zero gradients.
__device__ bool is_in_sequence(const BackwardContext& p, int64_t token) {
  const Sequences sequences{p.shape, p.in.cu_seqlens};
  return !p.shape.packed || (token >= sequences.bound(0) && token < sequences.bound(p.shape.sequences));
}

__device__ float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ float4 sum_fours(const float* first, int64_t count, int64_t stride) {
  float4 sum = {};
#pragma unroll 8
  for (int64_t i = 0; i < count; ++i) sum = plus(sum, *reinterpret_cast<const float4*>(first + i * stride));
  return sum;
}

// Of rows that have only `columns` left, an even number. The padding after those is never written.
__device__ float4 sum_columns(const float* first, int64_t count, int64_t stride, int columns) {
  if (columns >= 4) return sum_fours(first, count, stride);
  float4 sum = {};
#pragma unroll 1
  for (int64_t i = 0; i < count && columns > 0; ++i) sum.x += first[i * stride], sum.y += first[i * stride + 1];
  return sum;
}

// Four columns from `column` of a row of a compact gradient, which has `width`.
template <int kDims>
__device__ void write_four(float4 x, const View<kDims>& view, int64_t row, int column, int width) {
  if (!view || column >= width) return;
  with_element(view, row * width + column, [&](auto* to) {
    store_pair(to, x.x, x.y);
    if (column + 2 < width) store_pair(to + 2, x.z, x.w);
  });
}

// Element `index` of a head's sums, if they are by pair.
__device__ void write_bias(float sum, const BackwardContext& p, int head, int index) {
  const Shape& shape = p.shape;
  const int R = padded_rank(shape), rank = index / 2 % R, side = index / 2 / R % 2, angle = index / 4 / R;
  const int2 columns = pair_columns(angle, shape.d_state, p.options.interleaved);
  if (rank >= shape.rank || 2 * angle >= shape.d_state) return;
  write(sum, side == 0 ? p.gradients.q_bias : p.gradients.k_bias, head, rank, index % 2 ? columns.y : columns.x);
}

// A block takes padded_columns of a head's sums. Unless they are by pair, those are of one side and rank.
__device__ void close_bias(const BackwardContext& p, int block) {
  __shared__ __align__(16) float shares[4 * kThreads];
  const Shape& shape = p.shape;
  const bool by_pair = p.schedule.sums_biases_by_pair;
  const int R = p.schedule.bias_ranks(shape), N = padded_columns(shape), layers = p.schedule.key_layers;
  const int rank = block % R, side = block / R % 2, head = block / R / 2;
  const int column = 4 * threadIdx.x % N, share = 4 * threadIdx.x / N, share_count = 4 * kThreads / N;
  // A thread takes the same layer in every `apart`-th run.
  const int layer = share % layers, first_run = share / layers, apart = share_count / layers;
  const int64_t run_floats = int64_t{shape.heads} * layers * 2 * R * N;
  const float* first = p.buffers.bias_sums + first_run * run_floats +
                       (((int64_t{head} * layers + layer) * 2 + side) * R + rank) * N + column;
  const int64_t runs = shape.packed ? min(p.schedule.tile_runs, *p.buffers.used_tiles) : p.schedule.tile_runs;
  const int64_t count = first_run < apart ? (runs - first_run + apart - 1) / apart : 0;
  reinterpret_cast<float4*>(shares)[threadIdx.x] =
      sum_columns(first, count, apart * run_floats, by_pair ? 4 : shape.d_state - column);
  __syncthreads();
  if (by_pair) {
    if (threadIdx.x >= N) return;
    float sum = 0;
    for (int i = 0; i < share_count; ++i) sum += shares[i * N + threadIdx.x];
    write_bias(sum, p, head, (side * R + rank) * N + threadIdx.x);
  } else if (share == 0) {
    write_four(sum_fours(shares + column, share_count, N), side == 0 ? p.gradients.q_bias : p.gradients.k_bias,
               int64_t{head} * R + rank, column, shape.d_state);
  }
}

// A block per head.
__device__ void close_channels(const BackwardContext& p, int head) {
  constexpr int kMaxChannels = 256;
  __shared__ __align__(16) float shares[4 * kThreads], sums[8 * kMaxChannels];
  const ChannelSums& from = p.buffers.channel_sums;
  const int R = p.shape.rank, P = p.shape.headdim, thread = threadIdx.x;
  const int pitch = padded_channels(p.shape);
  const int64_t gate_items = p.schedule.gate_items;
  // Leaves the sum over the work items in `sums`.
  const auto sum_items = [&](const View<4>& view, int64_t items, int ranks) {
    const int count = ranks * pitch;
    const int column = 4 * thread % count, share = 4 * thread / count, share_count = 4 * kThreads / count;
    const int64_t own_items = (items - share + share_count - 1) / share_count;
    reinterpret_cast<float4*>(shares)[thread] =
        sum_fours(view.at<float>(share, head) + column, own_items, share_count * view.stride[0]);
    __syncthreads();
    if (share == 0) reinterpret_cast<float4*>(sums)[thread] = sum_fours(shares + column, share_count, count);
    __syncthreads();
  };
  const auto write_ranks = [&](const View<3>& to, const View<3>& mimo_o, const View<2>& norm_weight) {
    for (int i = thread; i < R * P; i += kThreads) {
      write(sums[i / P * pitch + i % P] * read_or(1.f, mimo_o, head, i / P, i % P) *
                read_or(1.f, norm_weight, head, i % P),
            to, head, i / P, i % P);
    }
  };
  if (from.mimo_v) sum_items(from.mimo_v, p.buffers.mimo_v_items, R), write_ranks(p.gradients.mimo_v, {}, {});
  if (from.mimo_z)
    sum_items(from.mimo_z, gate_items, R), write_ranks(p.gradients.mimo_z, p.in.mimo_o, p.in.norm_weight);
  if (from.out) {
    sum_items(from.out, gate_items, R), write_ranks(p.gradients.mimo_o, {}, p.in.norm_weight);
    if (thread < P) {
      float sum = 0;
      for (int r = 0; r < R; ++r) sum += sums[r * pitch + thread] * read_or(1.f, p.in.mimo_o, head, r, thread);
      write(sum, p.gradients.norm_weight, head, thread);
    }
  }
  if (from.skip) {
    sum_items(from.skip, gate_items, 1);
    if (p.gradients.D.stride[1] != 0) {
      if (thread < P) write(sums[thread], p.gradients.D, head, thread);
    } else if (thread < 32) {
      float sum = 0;
      for (int i = thread; i < P; i += 32) sum += sums[i];
      sum = warp_sum(sum);
      if (thread == 0) write(sum, p.gradients.D, head);
    }
  }
}

// Four columns of dq and of dk. If the gradient kernel has finished them, only those outside all sequences are left.
__device__ void close_keys(const BackwardContext& p, int64_t index) {
  const Shape& shape = p.shape;
  const int N = padded_columns(shape), group_parts = p.schedule.chunks / shape.groups * p.schedule.key_layers;
  const int64_t first = 4 * index, side_floats = shape.batch * shape.seqlen * shape.rank * N;
  if (first >= side_floats * shape.groups) return;
  const int64_t group_row = N == 192 ? first / 192 : first >> (__ffs(N) - 1);
  const int column = first - group_row * N;
  const int64_t row = shape.groups == 1 ? group_row : group_row / shape.groups;
  const int64_t group = group_row - row * shape.groups;
  const int count = !shape.packed || is_in_sequence(p, row / shape.rank) ? group_parts : 0;
  if (count > 0 && p.schedule.finishes_keys) return;
  const float* from = p.buffers.key_sums + group * group_parts * 2 * side_floats + row * N + column;
  float4 dq = {}, dk = {};
  if (const int columns = shape.d_state - column; columns < 4) {
    dq = sum_columns(from, count, 2 * side_floats, columns);
    dk = sum_columns(from + side_floats, count, 2 * side_floats, columns);
  } else {
    // There are seldom more than two parts, and one load at a time would leave DRAM half idle.
#pragma unroll 2
    for (int part = 0; part < count; part += 2, from += 4 * side_floats) {
      float4 x[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (part + i / 2 < count) x[i] = *reinterpret_cast<const float4*>(from + i * side_floats);
      }
      dq = plus(plus(dq, x[0]), x[2]), dk = plus(plus(dk, x[1]), x[3]);
    }
  }
  write_four(dq, p.gradients.q, group_row, column, shape.d_state);
  write_four(dk, p.gradients.k, group_row, column, shape.d_state);
}

// A job over (B, heads, S), in which a block has `tokens` places in a row. So short rows share a block.
struct TokenJob {
  int heads, tokens;

  constexpr int64_t blocks(const Shape& shape) const {
    return ceil_div<int64_t>(shape.batch * heads * shape.seqlen, tokens);
  }

  // The row, the head and the token of one of the block's places. The last block may have rows past the batch.
  __device__ int3 locate(const Shape& shape, uint32_t block, int own) const {
    const uint64_t place = uint64_t{block} * tokens + own, line = place / shape.seqlen, row = line / heads;
    return {int(row), int(line - row * heads), int(place - line * shape.seqlen)};
  }
};

constexpr TokenJob scalars_job(const BackwardContext& p) { return {p.shape.heads, kThreads}; }
constexpr TokenJob angles_job(const BackwardContext& p) {
  return {p.angles_per_head ? p.shape.heads : 1, 4 * kThreads / kBlockAngles};
}

// gamma = mix dt and rest = (1 - mix) dt, with mix = sigmoid(trap)
__device__ void close_scalars(const BackwardContext& p, uint32_t block) {
  const Shape& shape = p.shape;
  const auto [row, head, token] = scalars_job(p).locate(shape, block, threadIdx.x);
  if (row >= shape.batch) return;
  float dadt = 0, ddt = 0, dtrap = 0;
  if (is_in_sequence(p, token)) {
    const float4 sums =
        sum_fours(p.buffers.token_sums + ((int64_t{row} * shape.heads + head) * shape.seqlen + token) * kTokenGradients,
                  p.schedule.layers, shape.batch * shape.heads * shape.seqlen * kTokenGradients);
    const float of[kTokenGradients] = {sums.x, sums.y, sums.z, sums.w};
    const float adt = read_or(0.f, p.in.adt, row, head, token), dt = read_or(0.f, p.in.dt, row, head, token);
    const float trap = read_or(0.f, p.in.trap, row, head, token), mix = sigmoid(trap), unmixed = sigmoid(-trap);
    dadt = adt * kLog2E < kLeastLogDecay ? 0 : of[kOfAdt];
    ddt = mix * of[kOfGamma] + unmixed * of[kOfRest] + of[kOfPhaseStep];
    dtrap = dt * mix * unmixed * (of[kOfGamma] - of[kOfRest]);
  }
  write(dadt, p.gradients.adt, row, head, token);
  write(ddt, p.gradients.dt, row, head, token);
  write(dtrap, p.gradients.trap, row, head, token);
}

__device__ void close_angles(const BackwardContext& p, uint32_t block) {
  const Shape& shape = p.shape;
  const auto [row, head, token] = angles_job(p).locate(shape, block, 4 * threadIdx.x / kBlockAngles);
  const int parts = (p.angles_per_head ? 1 : p.schedule.chunks) * p.schedule.key_layers;
  if (row >= shape.batch) return;
  const bool counts = is_in_sequence(p, token);
  const int64_t plane = shape.batch * shape.seqlen * kBlockAngles, part_floats = angle_blocks(shape) * plane;
  const float* from = p.buffers.angle_sums + head * parts * part_floats + (row * shape.seqlen + token) * kBlockAngles;
  for (int first = 4 * threadIdx.x % kBlockAngles; first < shape.angles; first += kBlockAngles) {
    const float4 sums = sum_fours(from + first / kBlockAngles * plane + first % kBlockAngles, parts, part_floats);
    float dangles[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4 && p.options.squash_angles; ++i) {
      const float twice = 2 * read_or(0.f, p.in.angles, row, token, head, min(first + i, shape.angles - 1));
      dangles[i] *= 2 * kTwoPi * sigmoid(twice) * sigmoid(-twice);  // pi (1 - tanh^2)
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < shape.angles) write(counts ? dangles[i] : 0, p.gradients.angles, row, token, head, first + i);
    }
  }
}

// The blocks of each job, the slowest first.
struct ClosingJobs {
  int64_t biases, channels, angles, keys, scalars;

  constexpr explicit ClosingJobs(const BackwardContext& p)
      : biases(p.buffers.bias_sums ? p.shape.heads * 2 * p.schedule.bias_ranks(p.shape) : 0),
        channels(p.shape.heads),
        angles(p.buffers.angle_sums ? angles_job(p).blocks(p.shape) : 0),
        keys(blocks_for((p.gradients.q || p.gradients.k) && (!p.schedule.finishes_keys || p.shape.packed),
                        p.shape.batch * p.shape.seqlen * p.shape.rank * p.shape.groups * padded_columns(p.shape) / 4)),
        scalars(p.buffers.token_sums ? scalars_job(p).blocks(p.shape) : 0) {}
};

struct ClosingParams : BackwardContext {
  ClosingJobs jobs;
};

__global__ void __launch_bounds__(kThreads, 2) closing_kernel(const __grid_constant__ ClosingParams p) {
  ptx::follow_earlier_grids();
  int64_t block = blockIdx.x;
  const auto is_in = [&](int64_t job) {
    if (block < job) return true;
    block -= job;
    return false;
  };
  if (is_in(p.jobs.biases)) return close_bias(p, block);
  if (is_in(p.jobs.channels)) return close_channels(p, block);
  if (is_in(p.jobs.angles)) return close_angles(p, block);
  if (is_in(p.jobs.keys)) return close_keys(p, block * kThreads + threadIdx.x);
  close_scalars(p, block);
}

}  // namespace

cudaError_t launch_opening(const BackwardContext& context, cudaStream_t stream) {
  const Grid grid = context.grid(weight_blocks(context) + blocks_for(true, context.buffers.zeroed_count / 4), kThreads);
  return launch(reinterpret_cast<const void*>(opening_kernel), grid, context, stream);
}

cudaError_t launch_closing(const BackwardContext& context, cudaStream_t stream) {
  const ClosingJobs jobs(context);
  const Grid grid = context.grid(jobs.biases + jobs.channels + jobs.angles + jobs.keys + jobs.scalars, kThreads);
  return launch(reinterpret_cast<const void*>(closing_kernel), grid, ClosingParams{context, jobs}, stream);
}

}  // namespace mamba3::scan
