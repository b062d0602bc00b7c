#include "mamba3/fragments/sweep.cuh"

namespace mamba3::fragments {
template Kernel sweep_kernel_of_rank<DType::kBFloat16, Pass::kForward>(int);
template Kernel sweep_kernel_of_rank<DType::kFloat16, Pass::kForward>(int);
}  // namespace mamba3::fragments
