#include "mamba3/portable/sweep.cuh"

namespace mamba3::portable {
template const void* sweep_kernel_for<DType::kBFloat16>(const SweepParams&);
template const void* sweep_kernel_for<DType::kFloat16>(const SweepParams&);
template const void* sweep_kernel_for<DType::kFloat32>(const SweepParams&);
}  // namespace mamba3::portable
