// The kernel ahead of the fragment kernels. It puts each head's parameters into the order in which threads hold them,
// and does the same for shared angles, whose tanh it takes once for all heads.
#include "mamba3/fragments/kernels.h"
#include "mamba3/fragments/keys.cuh"
#include "mamba3/scan/tiles.cuh"

namespace mamba3::fragments {
namespace {

struct ArrangeParams {
  Shape shape;
  Inputs in;
  Options options;
  Arranged arranged;
};

// In the order of the members of Weights. A block takes one rank of one strand. Those of padding are zero.
__device__ void arrange_weights(const ArrangeParams& p, int strand, int rank) {
  const Inputs& in = p.in;
  const int R = padded_rank(p.shape), head = strand / slices(p.shape), pair = threadIdx.x % 32;
  const int channel = kChannels * (strand % slices(p.shape)) + pair / 8 * 16 + pair % 8;
  constexpr int kMimoV = 2 * kMostPanels, kMimoZ = kMimoV + 1, kOut = kMimoV + 2, kSkip = kMimoV + 3;
  for (int table = threadIdx.x / 32; table <= (rank == 0 ? kSkip : kOut); table += kWarps) {
    const auto weight = [&](int half) {
      const int own = channel + 8 * half;
      if (rank >= p.shape.rank || (table >= kMimoV && own >= p.shape.headdim)) return 0.f;
      if (table == kSkip) return read_or(0.f, in.D, head, own);
      if (table == kOut) return read_or(1.f, in.mimo_o, head, rank, own) * read_or(1.f, in.norm_weight, head, own);
      if (table >= kMimoV) return read_or(1.f, table == kMimoZ ? in.mimo_z : in.mimo_v, head, rank, own);
      const int column = column_of(p.shape, p.options, kBlockAngles * (table / 2) + pair, half);
      if (column >= p.shape.d_state) return 0.f;
      return read_or(0.f, table % 2 == kQuerySide ? in.q_bias : in.k_bias, head, rank, column);
    };
    float* to = p.arranged.weights + int64_t{strand} * weight_count(R) + table * R * kRows;
    store_pair(to + 2 * (table == kSkip ? pair : pair * R + rank), weight(0), weight(1));
  }
}

template <class T>
__device__ void arrange_rates(const ArrangeParams& p, Stretch tile, int panel, float2* to) {
  const int tokens = tile_tokens(p.shape);
  tile.remaining = min(tile.remaining, tokens);
  float rates[Columns<1>::kOwn];
  read_rates<T>(rates, p.shape, p.in, p.options, tile, angle_of(panel, threadIdx.x), threadIdx.x % 4);
#pragma unroll
  for (int octet = 0; octet < Columns<1>::kOctets; ++octet) {
    if (8 * octet < tokens) to[octet * kThreads + threadIdx.x] = {rates[2 * octet], rates[2 * octet + 1]};
  }
}

constexpr int64_t weight_blocks(const Shape& shape) {
  return int64_t{shape.heads} * slices(shape) * padded_rank(shape);
}

// After those blocks, each takes the angles of one panel of one tile.
template <class T>
__global__ void __launch_bounds__(kThreads) arrange_kernel(const __grid_constant__ ArrangeParams p) {
  const Shape& shape = p.shape;
  const int R = padded_rank(shape);
  if (blockIdx.x < weight_blocks(shape)) return arrange_weights(p, blockIdx.x / R, blockIdx.x % R);
  const uint32_t block = blockIdx.x - weight_blocks(shape);
  const int panel = block % turned_panels(shape), tokens = tile_tokens(shape);
  TileWork place{.tile = block / turned_panels(shape)};
  locate_tile(place, shape, p.in.cu_seqlens, tokens);
  if (place.remaining == 0) return;
  arrange_rates<T>(p, {place.row, 0, place.token, place.remaining}, panel,
                   arranged_rates(p.arranged, turned_panels(shape), place.tile, panel, tokens));
}

}  // namespace

cudaError_t launch_arrange(const SweepJob& job, const Arranged& arranged, cudaStream_t stream) {
  const Shape& shape = job.shape;
  const auto kernel = shape.dtype == DType::kBFloat16 ? arrange_kernel<bf16> : arrange_kernel<f16>;
  const Grid grid{weight_blocks(shape) + (arranged.rates ? tile_count(shape) * turned_panels(shape) : 0), kThreads};
  return launch(reinterpret_cast<const void*>(kernel), grid, ArrangeParams{shape, job.in, job.options, arranged},
                stream);
}

}  // namespace mamba3::fragments
