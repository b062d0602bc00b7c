#if defined(CUDA_KERNEL)
#include "bindings/card.h"

#include <cstdio>
#include <cstdlib>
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

// For tests: with MAMBA3_PLAN_FOR="8.6,28", launches are planned for a card of that capability and that many SMs.
Device planned_for(const Device& real) {
  const char* given = std::getenv("MAMBA3_PLAN_FOR");
  if (!given) return real;
  Device device{};
  char rest;
  const bool is_read = std::sscanf(given, "%2d.%1d,%4d%c", &device.major, &device.minor, &device.sm_count, &rest) == 3;
  // From 9.0 on, launches overlap, which takes instructions that older cards lack.
  if (is_read && device.major >= 8 && device.sm_count > 0 && (device.major < 9 || real.major >= 9)) return device;
  throw std::invalid_argument(std::string("MAMBA3_PLAN_FOR must be a capability from 8.0 ") +
                              (real.major < 9 ? "to 8.9" : "on") + " and a count of SMs, such as 8.6,28; got " + given);
}

}  // namespace

OnCard::OnCard(const Tensor& tensor) : guard_(tensor.get_device_index()) {
  const int index = tensor.get_device_index();
  // A new thread, such as autograd's, has no context until it asks, and encoding a tensor map needs one.
  check_launch("cudaSetDevice", cudaSetDevice(index));
  cudaDeviceGetAttribute(&device.major, cudaDevAttrComputeCapabilityMajor, index);
  cudaDeviceGetAttribute(&device.minor, cudaDevAttrComputeCapabilityMinor, index);
  cudaDeviceGetAttribute(&device.sm_count, cudaDevAttrMultiProcessorCount, index);
#if defined(MAMBA3_AS_CARD)  // the kernels are an older card's, and lack what a plan for this one would count on
  device.major = MAMBA3_AS_CARD / 10, device.minor = MAMBA3_AS_CARD % 10;
#endif
  device = planned_for(device);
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
