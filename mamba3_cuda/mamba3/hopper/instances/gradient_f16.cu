#include "mamba3/hopper/gradient.cuh"

namespace mamba3::hopper {
template const void* gradient_kernel_of_rank<DType::kFloat16>(int);
}
