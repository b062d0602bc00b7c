// The kernels of the backward that all paths use, as its launcher sees them. All take the same parameters.
#pragma once

#include "common/launch.h"
#include "mamba3/api.h"
#include "mamba3/scan/schedule.h"

namespace mamba3::scan {

struct BackwardContext : BackwardParams {
  BackwardSchedule schedule;
  BackwardBuffers buffers;
  bool angles_per_head;
  int first_chunk, chunks, first_head, heads;  // of this round

  Grid grid(int64_t blocks, int threads) const {
    return {.blocks = blocks, .threads = threads, .starts_early = schedule.starts_early};
  }
};

// For packed sequences. Comes after the first sweeps, and before the gradient kernel.
cudaError_t launch_tile_listing(const BackwardContext& context, cudaStream_t stream);

// Clears the sums, and lays out the strands' weights if the gradient kernel reads them.
cudaError_t launch_opening(const BackwardContext& context, cudaStream_t stream);

// Differentiates the initial state, and prepares what the final one contributes. Comes after a round's sweeps.
cudaError_t launch_edges(const BackwardContext& context, cudaStream_t stream);

// Adds up all the partial sums, in a fixed order, and writes the gradients.
cudaError_t launch_closing(const BackwardContext& context, cudaStream_t stream);

}  // namespace mamba3::scan
