// What each path brings to the launches that forward.cpp and backward.cpp lay down.
#pragma once

#include "mamba3/scan/backward.h"
#include "mamba3/scan/path.h"
#include "mamba3/scan/sweep.h"

namespace mamba3::scan {

struct Path {
  const PathSpec& spec;
  // Fills the staging. It comes once before the forward's sweeps, and before those of each round of the backward. It
  // may point the job at what it wrote.
  cudaError_t (*launch_preparation)(SweepJob& job, const Staging& staging, cudaStream_t stream);
  cudaError_t (*launch_sweep)(Pass pass, const SweepJob& job, const Staging& staging, cudaStream_t stream);
  cudaError_t (*launch_gradient)(const BackwardContext& context, cudaStream_t stream);
};

constexpr bool squashes_shared_angles(const Inputs& in, const Options& options) {
  return options.squash_angles && in.angles.stride[2] == 0;
}

}  // namespace mamba3::scan
