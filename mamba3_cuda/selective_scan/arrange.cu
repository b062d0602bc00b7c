#include "selective_scan/arrange.h"

#include "common/launch.h"
#include "selective_scan/arithmetic.cuh"

namespace mamba3::selective {
namespace {

struct Params {
  Shape shape;
  View<2> A;
  Side sides[2];
  Arranged out;
  bool has_bounds;
  unsigned side_blocks, steps, tiles, groups, group_strips;
};

static_assert(kThreads == 2 * kTile && kThreads == kStateStep * kStrip);

// A block writes kStateStep states of one tile's B and C or, if it comes after all those, of one strip's rates.
__global__ void __launch_bounds__(kThreads) arrange(const __grid_constant__ Params p) {
  const int first_state = blockIdx.x % p.steps * kStateStep;
  if (blockIdx.x >= p.side_blocks) {
    const unsigned block = blockIdx.x - p.side_blocks, strip = block / p.steps;
    const int n = first_state + threadIdx.x / kStrip;
    const int64_t channel = int64_t{strip % p.group_strips} * kStrip + threadIdx.x % kStrip;
    const int64_t group_channels = p.shape.group_channels();
    const bool live = n < p.shape.d_state && channel < group_channels;
    p.out.rates[int64_t{block} * kThreads + threadIdx.x] =
        live ? rate_of(read_or(0.f, p.A, strip / p.group_strips * group_channels + channel, n)) : 0.f;
    return;
  }
  const unsigned tile = blockIdx.x / p.steps, row = tile / p.tiles;
  const int side = threadIdx.x / kTile, place = threadIdx.x % kTile;
  const int64_t token =
      int64_t{tile % p.tiles} * kTile + place / 4 % kRuns * kRun + place / (4 * kRuns) * 4 + place % 4;
  // With bounds the batch is 1.
  const bool exists =
      token < p.shape.length && !(p.has_bounds && p.out.marks[tile % p.tiles].sets.outside >> token % kTile & 1);
  float values[kStateStep];
#pragma unroll
  for (int i = 0; i < kStateStep; ++i) {
    const int n = first_state + i;
    const bool live = n < p.shape.d_state && exists;
    values[i] = live ? read_or(1.f, p.sides[side].varying, row / p.groups, row % p.groups, n, token) : 0.f;
  }
#pragma unroll
  for (int i = 0; i < kStateStep; ++i) {
    p.out.sides[(int64_t{blockIdx.x} * kStateStep + i) * kThreads + threadIdx.x] = values[i];
  }
}

}  // namespace

cudaError_t launch_arrange(const Shape& s, const Inputs& in, const Packing& packing, const Arranged& arranged,
                           cudaStream_t stream) {
  if (packing) MAMBA3_TRY(launch_marks(s, packing, arranged.marks, stream));
  const int64_t steps = s.padded_states() / kStateStep, side_blocks = s.batch * s.groups * s.tiles() * steps;
  const Params params{.shape = s,
                      .A = in.A,
                      .sides = {in.B, in.C},
                      .out = arranged,
                      .has_bounds = static_cast<bool>(packing.cu_seqlens),
                      .side_blocks = static_cast<unsigned>(side_blocks),
                      .steps = static_cast<unsigned>(steps),
                      .tiles = static_cast<unsigned>(s.tiles()),
                      .groups = static_cast<unsigned>(s.groups),
                      .group_strips = static_cast<unsigned>(s.group_strips())};
  return launch(reinterpret_cast<const void*>(arrange), {side_blocks + s.strips() * steps, kThreads}, params, stream);
}

}  // namespace mamba3::selective
