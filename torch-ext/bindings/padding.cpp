#if defined(CUDA_KERNEL)
#include "bindings/padding.h"

#include "mamba3/scan/geometry.h"
#include "mamba3/scan/padding.h"

namespace mamba3::bindings {
namespace {

void copy(const Tensor& rows, const Tensor& padded, int parts, bool copies_back, const OnCard& card) {
  const auto sizes = rows.sizes();
  const scan::PaddingParams params{.rows = rows_of(rows),
                                   .padded = padded.data_ptr(),
                                   .batch = sizes[0],
                                   .seqlen = sizes[1],
                                   .ranks = sizes.size() == 5 ? static_cast<int>(sizes[2]) : 1,
                                   .heads = static_cast<int>(sizes[sizes.size() - 2]),
                                   .parts = parts,
                                   .width = static_cast<int>(sizes.back() / parts),
                                   .copies_back = copies_back};
  check_launch("padding", scan::launch_padding(params, card.stream));
}

}  // namespace

Tensor padded_like(const Tensor& rows, int parts) {
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes.back() = parts * scan::whole_vectors(sizes.back() / parts);
  return window(empty(rows, sizes), 0, rows.sizes().vec(), compact_strides(sizes));
}

Tensor padded_copy(const Tensor& rows, const OnCard& card, int parts) {
  const Tensor padded = padded_like(rows, parts);
  copy(rows, padded, parts, /*copies_back=*/false, card);
  return padded;
}

void copy_from_padded(const Tensor& rows, const Tensor& padded, const OnCard& card) {
  copy(rows, padded, 1, /*copies_back=*/true, card);
}

}  // namespace mamba3::bindings
#endif
