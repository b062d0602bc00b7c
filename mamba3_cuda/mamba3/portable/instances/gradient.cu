#include "mamba3/portable/gradient.cuh"

namespace mamba3::portable {
template const void* gradient_kernel_for<DType::kBFloat16>();
template const void* gradient_kernel_for<DType::kFloat16>();
template const void* gradient_kernel_for<DType::kFloat32>();
}  // namespace mamba3::portable
