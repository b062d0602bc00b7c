#if defined(CUDA_KERNEL)
#include "bindings/matvec.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "matvec/matvec.h"

namespace mamba3::bindings {
namespace {

Tensor readable(const Tensor& rows) {
  return rows.is_contiguous() ? with_aligned_rows(rows, matvec::kPack) : compact_copy(rows);
}

}  // namespace

Tensor multiply_few(Tensor x, Tensor weight, bool is_gated) {
  const OnCard card(x);
  const int64_t depth = weight.size(1), width = weight.size(0) / (is_gated ? 2 : 1);
  STD_TORCH_CHECK(depth > 0 && depth % matvec::kPack == 0 && width > 0 && std::max(depth, width) < 1 << 30 &&
                      x.sizes().back() == depth && x.numel() > 0 && x.numel() <= matvec::kMaxTokens * depth &&
                      x.element_size() == 2 && x.scalar_type() == weight.scalar_type(),
                  "mamba3: the matvec kernel does not take these operands");
  x = readable(x), weight = readable(weight);
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = width;
  const Tensor y = empty(x, sizes);
  const matvec::Params params{.tokens = static_cast<int>(x.numel() / depth),
                              .depth = static_cast<int>(depth),
                              .width = static_cast<int>(width),
                              .is_gated = is_gated,
                              .element = element_of(x),
                              .x = x.data_ptr(),
                              .weight = weight.data_ptr(),
                              .y = y.data_ptr()};
  check_launch("matvec", matvec::launch_matvec(params, card.device.sm_count, card.device.major >= 9, card.stream));
  return y;
}

}  // namespace mamba3::bindings
#endif
