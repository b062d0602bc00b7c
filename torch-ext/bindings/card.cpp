#if defined(CUDA_KERNEL)
#include "bindings/card.h"

#include <stdexcept>

#include "bindings/memory.h"

namespace mamba3::bindings {
namespace {

// `lack` leads up to the card's name.
[[noreturn]] void throw_without_code(const std::string& lack, const std::string& remedy) {
  int index = 0;
  cudaDeviceProp card = {};
  cudaGetDevice(&index);
  cudaGetDeviceProperties(&card, index);
  const std::string capability = capability_of({card.major, card.minor});
  throw std::runtime_error("mamba3: " + lack + " " + card.name + " (compute capability " + capability + "). " + remedy +
                           " a build for this card with kernels.get_kernel, or build from source with a CUDA toolkit "
                           "that knows the card, either without --card or with --card " +
                           capability + ".");
}

}  // namespace

OnCard::OnCard(const Tensor& tensor) : guard_(tensor.get_device_index()) {
  const int index = tensor.get_device_index();
  // A new thread, such as autograd's, has no context until it asks, and encoding a tensor map needs one.
  check_launch("cudaSetDevice", cudaSetDevice(index));
  cudaDeviceGetAttribute(&device.major, cudaDevAttrComputeCapabilityMajor, index);
  cudaDeviceGetAttribute(&device.minor, cudaDevAttrComputeCapabilityMinor, index);
  cudaDeviceGetAttribute(&device.sm_count, cudaDevAttrMultiProcessorCount, index);
  void* current = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &current));
  stream = static_cast<cudaStream_t>(current);
}

void check_launch(const char* op, cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or torch's next launch would report this error as its own
  const std::string failure = std::string("mamba3: ") + op + " failed: " + cudaGetErrorString(error);
  switch (error) {
    case cudaErrorMemoryAllocation:  // of a kernel's code, which is loaded at its first launch
      throw_out_of_memory("CUDA out of memory. " + failure);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      throw_without_code("this build has no code for", "Load");
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      throw_without_code("the driver cannot compile PTX here, and this build has no other code for",
                         "Update the driver, load");
    default:
      throw std::runtime_error(failure);
  }
}

}  // namespace mamba3::bindings
#endif
