#include "mamba3/fragments/gradient.cuh"

namespace mamba3::fragments {
template Kernel gradient_kernel_of_rank<DType::kBFloat16>(int);
template Kernel gradient_kernel_of_rank<DType::kFloat16>(int);
}  // namespace mamba3::fragments
