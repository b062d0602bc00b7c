#include "mamba3/hopper/tensor_map.h"

#include "mamba3/hopper/spec.h"

namespace mamba3::hopper {
namespace {

// Fetched at run time, because Hub kernels do not link against the driver.
auto find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

cudaError_t describe_rows(CUtensorMap& map, const Rows& rows, const Shape& shape, RowSizes sizes) {
  if (!rows) return cudaSuccess;
  static const auto encode = find_encoder();
  if (!encode) return cudaErrorInsufficientDriver;

  // An axis of length 1 has stride 0 in a View, and gets the least positive one.
  const auto bytes = [&](int axis) -> cuuint64_t { return rows.stride[axis] ? 2 * rows.stride[axis] : 16; };
  const cuuint64_t lengths[] = {cuuint64_t(sizes.width), cuuint64_t(shape.seqlen), cuuint64_t(sizes.ranks),
                                cuuint64_t(sizes.heads), cuuint64_t(shape.batch)};
  // Only q and k that are expanded from one group have several heads at one address.
  const cuuint64_t strides[] = {bytes(1), bytes(2), sizes.heads > 1 ? cuuint64_t(2 * rows.stride[3]) : bytes(3),
                                bytes(0)};
  const int box_ranks = sizes.ranks > 1 ? padded_rank(shape) : 1;
  const cuuint32_t box[] = {64, cuuint32_t(tile_tokens(shape)), cuuint32_t(box_ranks), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, rows.data, lengths, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace mamba3::hopper
