// The kernel between the two launches of a split sweep, which chains the segments' summaries.
#include "mamba3/algebra.cuh"
#include "mamba3/scan/work.cuh"

namespace mamba3::scan {
namespace {

constexpr int kChainThreads = 256;

constexpr int chain_blocks_per_state(const Shape& shape) {
  return kChannels * padded_columns(shape) / 4 / kChainThreads;
}

struct ChainParams : SweepJob {
  int pair_span;
};

// state at the next cut = decay * state at this cut + summary, turned by the phase at this cut
//
// A summary starts from phase zero, except in the adjoint pass, which knows every tile's phase. A thread has two rotary
// pairs, and the blocks of a sequence's first cut walk all its cuts.
template <bool kTurn>
__global__ void __launch_bounds__(kChainThreads) chain_kernel(const __grid_constant__ ChainParams p) {
  constexpr int kAhead = 8;  // cuts whose loads are in flight together; not measured
  const int N = padded_columns(p.shape), pitch = angle_pitch(N), strands = p.heads * slices(p.shape),
            parts = chain_blocks_per_state(p.shape);
  const int strand = blockIdx.x / parts % strands, first_cut = blockIdx.x / parts / strands;
  ptx::let_later_grids_start();
  ptx::follow_earlier_grids();
  Segment segment;
  if (!find_segment(p, p.shape.sequences + first_cut, tile_tokens(p.shape), segment)) return;
  const Listing::Cuts split = cuts_of(p);
  if (segment.first_step != split.lead_tiles) return;
  if (is_padding(p.boundary, state_row_of(p.boundary, segment.sequence))) return;
  const int cuts = ceil_div(segment.tiles - split.lead_tiles, split.segment_tiles);

  const int index = blockIdx.x % parts * kChainThreads + threadIdx.x, channel = index / (N / 4),
            angle = index % (N / 4) * 2;
  const bool interleaved = p.options.interleaved;
  const int half_span = p.pair_span / 2;
  const int column = interleaved ? 2 * angle : angle + angle / half_span * half_span,
            apart = interleaved ? 2 : half_span;
  if (column + apart >= N) return;  // a span that is cut short holds only the zeros that pad d_state
  const auto number = [&](int cut) { return int64_t{strand} * p.split.cuts + first_cut + cut * p.shape.batch; };
  const auto state_at = [&](int cut) { return p.cuts.states + (number(cut) * kChannels + channel) * N + column; };
  const auto phases_at = [&](const float* phases, int cut) {
    const float* from = phases + number(cut) * pitch + angle;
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
        if (channel == 0) store_pair(p.cuts.phases + number(first + i) * pitch + angle, phase.x, phase.y);
      }
      a = {fmaf(decay[i], a.x, own_a[i].x), fmaf(decay[i], a.y, own_a[i].y)};
      b = {fmaf(decay[i], b.x, own_b[i].x), fmaf(decay[i], b.y, own_b[i].y)};
      store_pair(state_at(first + i), a.x, a.y), store_pair(state_at(first + i) + apart, b.x, b.y);
    }
  }
}

}  // namespace

cudaError_t launch_chain(Pass pass, const SweepJob& job, int pair_span, bool starts_early, cudaStream_t stream) {
  const auto kernel = pass == Pass::kAdjoint ? chain_kernel<false> : chain_kernel<true>;
  const int64_t first_cuts = job.shape.packed ? job.split.cuts : job.shape.batch;
  const Grid grid{.blocks = first_cuts * job.heads * slices(job.shape) * chain_blocks_per_state(job.shape),
                  .threads = kChainThreads,
                  .starts_early = starts_early};
  return launch(reinterpret_cast<const void*>(kernel), grid, ChainParams{job, pair_span}, stream);
}

}  // namespace mamba3::scan
