#include "common/launch.h"

#include <map>
#include <mutex>
#include <utility>

namespace mamba3 {
namespace {

constexpr int kDefaultSharedLimit = 48 * 1024;

// A kernel's limit on a card holds for all threads, so it only ever rises: another thread may be about to launch with
// more than this one needs.
cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> limits;
  int card;
  MAMBA3_TRY(cudaGetDevice(&card));
  const std::lock_guard lock(mutex);
  int& limit = limits[{kernel, card}];
  if (bytes <= limit) return cudaSuccess;
  MAMBA3_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_untyped(const void* kernel, const Grid& grid, const void* params, cudaStream_t stream) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (grid.shared_bytes > kDefaultSharedLimit) MAMBA3_TRY(allow_shared_bytes(kernel, grid.shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks),
                                     .blockDim = dim3(grid.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  void* arguments[] = {const_cast<void*>(params)};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // namespace mamba3
