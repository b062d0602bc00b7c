// The forward and the backward over whole sequences, on any path.
#pragma once

#include "mamba3/scan/paths.h"

namespace mamba3::scan {

// A workspace is aligned to 256 bytes, and never null.
int64_t workspace_bytes(const Path& path, const ForwardParams& params, const Device& device);
int64_t workspace_bytes(const Path& path, const BackwardParams& params, const Device& device);

cudaError_t launch_scan(const Path& path, const ForwardParams& params, const Device& device, void* workspace,
                        cudaStream_t stream);
cudaError_t launch_scan(const Path& path, const BackwardParams& params, const Device& device, void* workspace,
                        cudaStream_t stream);

}  // namespace mamba3::scan
