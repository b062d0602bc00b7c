#include "common/launch.h"
#include "common/ptx_sm80.cuh"
#include "mamba3/scan/geometry.h"
#include "mamba3/scan/padding.h"

namespace mamba3::scan {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;  // a thread's elements whose loads are in flight together; not measured

// A block takes one rank of one token. Neighbouring lanes have neighbouring elements, whatever the rows' alignment.
__global__ void __launch_bounds__(kThreads) padding_kernel(const __grid_constant__ PaddingParams p) {
  const uint32_t pitch = whole_vectors(p.width), count = p.heads * p.parts * pitch, token = blockIdx.x / p.ranks;
  uint16_t* const rows = p.rows.at<uint16_t>(token / p.seqlen, token % p.seqlen, blockIdx.x % p.ranks);
  uint16_t* const padded = static_cast<uint16_t*>(p.padded) + uint64_t{blockIdx.x} * count;
  for (uint32_t first = threadIdx.x; first < count; first += kBatch * kThreads) {
    uint16_t* to[kBatch];
    uint32_t bits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = first + i * kThreads, part = index / pitch, column = index % pitch;
      const uint32_t head = part >> (p.parts - 1), in_row = (part & (p.parts - 1)) * p.width + column;
      uint16_t* const own = rows + head * p.rows.stride[3] + in_row * p.rows.stride[4];
      const bool exists = index < count && column < p.width;
      bits[i] = ptx::load_global_if<uint16_t>(exists, p.copies_back ? padded + index : own);
      to[i] = p.copies_back ? (exists ? own : nullptr) : (index < count ? padded + index : nullptr);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (to[i]) *to[i] = bits[i];
    }
  }
}

}  // namespace

cudaError_t launch_padding(const PaddingParams& params, cudaStream_t stream) {
  const Grid grid{params.batch * params.seqlen * params.ranks, kThreads};
  return launch(reinterpret_cast<const void*>(padding_kernel), grid, params, stream);
}

}  // namespace mamba3::scan
