// Launching a kernel that takes one struct of parameters.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#define MAMBA3_TRY(call)                                                      \
  do {                                                                        \
    if (const cudaError_t error = (call); error != cudaSuccess) return error; \
  } while (false)

namespace mamba3 {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;            // blocks in each
  bool starts_early = false;  // sm_90 and later: the kernel itself calls follow_earlier_grids
};

cudaError_t launch_untyped(const void* kernel, const Grid& grid, const void* params, cudaStream_t stream);

template <class Params>
cudaError_t launch(const void* kernel, const Grid& grid, const Params& params, cudaStream_t stream) {
  return launch_untyped(kernel, grid, &params, stream);
}

}  // namespace mamba3
