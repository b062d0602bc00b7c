// The launches of a sweep, and the kernel between them that chains the segments' summaries.
#include "common/launch.h"
#include "mamba3/algebra.cuh"
#include "mamba3/hopper/tensor_map.h"
#include "mamba3/hopper/work.cuh"

namespace mamba3::hopper {
namespace {

constexpr int kChainThreads = 256;

constexpr int chain_blocks_per_state(const Shape& shape) { return kChannels * shape.d_state / 4 / kChainThreads; }

// state at the next cut = decay * state at this cut + summary, turned by the phase at this cut
//
// A summary starts from phase zero, except in the adjoint pass, which knows every tile's phase. A thread has two rotary
// pairs, and the blocks of a sequence's first cut walk all its cuts.
template <bool kTurn>
__global__ void __launch_bounds__(kChainThreads) chain_kernel(const __grid_constant__ SweepParams p) {
  constexpr int kAhead = 8;  // cuts whose loads are in flight together
  const int N = p.shape.d_state, strands = p.heads * slices(p.shape), parts = chain_blocks_per_state(p.shape);
  const int strand = blockIdx.x / parts % strands, first_cut = blockIdx.x / parts / strands;
  Segment segment;
  if (!find_segment(p, p.shape.sequences + first_cut, tile_tokens(p.shape), segment)) return;
  if (segment.first_step != p.split.lead_tiles) return;
  const int cuts = ceil_div(segment.tiles - p.split.lead_tiles, p.split.segment_tiles);

  const int index = blockIdx.x % parts * kChainThreads + threadIdx.x, channel = index / (N / 4),
            angle = index % (N / 4) * 2;
  const bool interleaved = p.options.interleaved;
  const int column = interleaved ? 2 * angle : angle, apart = interleaved ? 2 : N / 2;
  const auto number = [&](int cut) { return int64_t{first_cut + cut} * strands + strand; };
  const auto state_at = [&](int cut) { return p.cuts.states + (number(cut) * kChannels + channel) * N + column; };
  const auto phases_at = [&](const float* phases, int cut) {
    const float* from = phases + number(cut) * kMaxAngles + angle;
    return float2{kTurn && angle < p.shape.angles ? from[0] : 0, kTurn && angle + 1 < p.shape.angles ? from[1] : 0};
  };

  float2 a = load_pair(state_at(0)), b = load_pair(state_at(0) + apart), phase = phases_at(p.cuts.phases, 0);
  for (int first = 1; first < cuts; first += kAhead) {
    float2 own_a[kAhead], own_b[kAhead], advance[kAhead];
    float decay[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int cut = min(first + i, cuts - 1);
      own_a[i] = load_pair(state_at(cut)), own_b[i] = load_pair(state_at(cut) + apart);
      advance[i] = phases_at(p.cuts.phase_sums, cut);
      decay[i] = ptx::exp2(p.cuts.decay_sums[number(cut)]);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= cuts) break;
      if constexpr (kTurn) {
        const float2 turn0 = {__cosf(kTwoPi * phase.x), __sinf(kTwoPi * phase.x)};
        const float2 turn1 = {__cosf(kTwoPi * phase.y), __sinf(kTwoPi * phase.y)};
        if (interleaved) {
          rotate(own_a[i].x, own_a[i].y, turn0), rotate(own_b[i].x, own_b[i].y, turn1);
        } else {
          rotate(own_a[i].x, own_b[i].x, turn0), rotate(own_a[i].y, own_b[i].y, turn1);
        }
        phase = {wrap(phase.x + advance[i].x), wrap(phase.y + advance[i].y)};
        if (channel == 0) store_pair(p.cuts.phases + number(first + i) * kMaxAngles + angle, phase.x, phase.y);
      }
      a = {fmaf(decay[i], a.x, own_a[i].x), fmaf(decay[i], a.y, own_a[i].y)};
      b = {fmaf(decay[i], b.x, own_b[i].x), fmaf(decay[i], b.y, own_b[i].y)};
      store_pair(state_at(first + i), a.x, a.y), store_pair(state_at(first + i) + apart, b.x, b.y);
    }
  }
}

template <Pass kPass>
const void* sweep_kernel_of(const Shape& shape) {
  return with_type_and_size(shape,
                            [&]<DType kDType, int N>() { return sweep_kernel_of_rank<kDType, N, kPass>(shape.rank); });
}

}  // namespace

cudaError_t launch_sweep(Pass pass, SweepParams& p, cudaStream_t stream) {
  const Shape& shape = p.shape;
  const RowSizes keys{shape.rank, shape.groups, shape.d_state}, values{1, shape.heads, shape.headdim};
  const RowSizes y{p.options.keep_ranks ? shape.rank : 1, shape.heads, shape.headdim};
  MAMBA3_TRY(describe_rows(p.q_map, p.in.q, shape, keys));
  MAMBA3_TRY(describe_rows(p.k_map, p.in.k, shape, keys));
  MAMBA3_TRY(describe_rows(p.v_map, p.in.v, shape, values));
  MAMBA3_TRY(describe_rows(p.z_map, p.in.z, shape, values));
  MAMBA3_TRY(describe_rows(p.dy_map, p.dy, shape, y));
  MAMBA3_TRY(describe_rows(p.out_map, p.out, shape, pass == Pass::kForward ? y : values));

  const void* kernel = pass == Pass::kForward  ? sweep_kernel_of<Pass::kForward>(shape)
                       : pass == Pass::kReplay ? sweep_kernel_of<Pass::kReplay>(shape)
                                               : sweep_kernel_of<Pass::kAdjoint>(shape);
  const int64_t strands = int64_t{p.heads} * slices(shape);
  const auto sweep = [&](int64_t items, bool after_chain) {
    p.after_chain = after_chain;
    return launch(kernel, {items * strands, kSweepThreads, kSharedBytes, slices(shape)}, p, stream);
  };
  MAMBA3_TRY(sweep(shape.sequences + p.split.cuts + 2 * shape.packed, false));
  if (p.split.cuts_per_row > 1) {
    const auto chain = pass == Pass::kAdjoint ? chain_kernel<false> : chain_kernel<true>;
    const Grid grid{p.split.cuts * strands * chain_blocks_per_state(shape), kChainThreads};
    MAMBA3_TRY(launch(reinterpret_cast<const void*>(chain), grid, p, stream));
  }
  return sweep(p.split.cuts, true);
}

cudaError_t launch_forward(const ForwardParams& params, const Device& device, void* workspace, cudaStream_t stream) {
  const Shape& shape = params.shape;
  const Split split = choose_split(shape, shape.heads, device);
  Arena arena(workspace);
  SweepParams sweep{.shape = shape,
                    .in = params.in,
                    .options = params.options,
                    .boundary = params.boundary,
                    .out = params.y,
                    .heads = shape.heads,
                    .split = split,
                    .cuts = take_cut_buffers(arena, shape, shape.heads, split)};
  return launch_sweep(Pass::kForward, sweep, stream);
}

}  // namespace mamba3::hopper
