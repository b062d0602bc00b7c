// A sweep walks the tiles of each strand with the state in registers. This is what its implementations share.
#pragma once

#include "common/launch.h"
#include "mamba3/api.h"
#include "mamba3/scan/schedule.h"

namespace mamba3::scan {

enum class Pass {
  kForward,  // y
  kReplay,   // the forward again, back through the gate and the norm: dz, and records of S and dY
  kAdjoint,  // from the last tile to the first: dv, and records of dS
};

struct SweepJob {
  Shape shape;
  Inputs in;
  Options options;
  Boundary boundary;  // the adjoint pass goes from the gradient of the final ssm to that of the initial one
  Rows out;           // y, dz or dv
  Rows dy;
  Records records;
  ChannelSums sums;       // the pass fills in those that it can
  int first_head, heads;  // those that this sweep covers
  Split split;
  CutBuffers cuts;
  Listing listing;
  Checkpoints checkpoints;  // that a forward writes
  bool has_rates;           // in place of the angles, from Staging::rates
  // Set by launch_stages.
  bool summarises;  // the segments after cuts
  int first_block;  // the number of this launch's first among all of the sweep
};

// The Listing of the first heads serves the later ones too.
constexpr bool makes_listing(const SweepJob& job) {
  return job.shape.packed && job.shape.sequences > 0 && job.first_head == 0 &&
         job.split.cuts + job.split.bundling.shares > 0;
}

// Comes before the job's sweep and its preparation.
cudaError_t launch_bundle_listing(Pass pass, const SweepJob& job, bool starts_early, cudaStream_t stream);

// In the states at the cuts, the halves of a rotary pair lie within the same run of `pair_span` columns.
cudaError_t launch_chain(Pass pass, const SweepJob& job, int pair_span, bool starts_early, cudaStream_t stream);

// The launches that Split describes. `Params` is a SweepJob, and `grid` lacks the number of blocks.
template <class Params>
cudaError_t launch_stages(Pass pass, const void* kernel, Grid grid, Params& params, int pair_span,
                          cudaStream_t stream) {
  const Shape& shape = params.shape;
  const Split& split = params.split;
  const int64_t strands = params.heads * slices(shape), leads = split.bundling.bundles * strands;
  const int64_t later = split.places(shape) * strands - leads;
  const auto sweep = [&](int64_t first_block, int64_t blocks, bool summarises) {
    params.first_block = first_block, grid.blocks = blocks, params.summarises = summarises;
    return launch(kernel, grid, params, stream);
  };
  if (split.relay_blocks > 0) {
    // A segment comes `leads` blocks after its predecessor, so they never share a launch.
    const int64_t most = split.relay_blocks < leads ? split.relay_blocks : leads;
    for (int64_t first = 0; first < leads + later; first += most) {
      const int64_t left = leads + later - first;
      MAMBA3_TRY(sweep(first, left < most ? left : most, false));
    }
    return cudaSuccess;
  }
  MAMBA3_TRY(sweep(0, leads + later + 2 * shape.packed * strands, !split.at_checkpoints));
  if (split.at_checkpoints) return cudaSuccess;
  if (split.cuts_per_row > 1) MAMBA3_TRY(launch_chain(pass, params, pair_span, grid.starts_early, stream));
  return later > 0 ? sweep(leads, later, false) : cudaSuccess;
}

}  // namespace mamba3::scan
