#include "mamba3/hopper/gradient.cuh"

namespace mamba3::hopper {
template const void* gradient_kernel_of_rank<DType::kBFloat16>(int);
}
