// What each path brings to the launches that forward.cpp and backward.cpp lay down.
#pragma once

#include "mamba3/scan/backward.h"
#include "mamba3/scan/sweep.h"

namespace mamba3::hopper {

constexpr bool squashes_shared_angles(const Inputs& in, const Options& options) {
  return options.squash_angles && in.angles.stride[2] == 0;
}

// Comes before a sweep. The job then reads `rates` in place of its angles.
cudaError_t launch_squash(SweepJob& job, float* rates, cudaStream_t stream);
cudaError_t launch_sweep(Pass pass, const SweepJob& job, cudaStream_t stream);
cudaError_t launch_gradient(const BackwardContext& context, cudaStream_t stream);

}  // namespace mamba3::hopper

namespace mamba3::portable {

// Comes before all sweeps. With a snapshot, the job then reads the pool's angles and keys from there.
cudaError_t launch_staging(const SweepJob& job, const Staging& staging, cudaStream_t stream);
cudaError_t launch_sweep(Pass pass, const SweepJob& job, const Staging& staging, cudaStream_t stream);
cudaError_t launch_gradient(const BackwardContext& context, cudaStream_t stream);

}  // namespace mamba3::portable
