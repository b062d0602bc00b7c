#if defined(CUDA_KERNEL)
#include "bindings/swiglu.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "swiglu/swiglu.h"

namespace mamba3::bindings {
namespace {

void run(const Tensor& given, const Tensor& y, void* dx) {
  const OnCard card(y);
  const Tensor x = given.is_contiguous() ? given : compact_copy(given);
  const int64_t width = y.sizes().back();
  const swiglu::Params params{y.numel() / width, width, element_of(x), x.data_ptr(), y.data_ptr(), dx};
  check_launch("swiglu", swiglu::launch_swiglu(params, card.device.major >= 9, card.stream));
}

}  // namespace

Tensor swiglu_forward(Tensor x) {
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() /= 2;
  const Tensor y = empty(x, sizes);
  run(x, y, nullptr);
  return y;
}

Tensor swiglu_backward(Tensor dy, Tensor x) {
  const Tensor dx = compact_like(x);
  run(x, dy.is_contiguous() ? dy : compact_copy(dy), dx.data_ptr());
  return dx;
}

}  // namespace mamba3::bindings
#endif
