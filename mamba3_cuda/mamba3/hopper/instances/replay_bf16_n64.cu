#include "mamba3/hopper/sweep.cuh"

namespace mamba3::hopper {
template const void* sweep_kernel_of_rank<DType::kBFloat16, 64, Pass::kReplay>(int);
}
