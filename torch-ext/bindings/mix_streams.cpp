#if defined(CUDA_KERNEL)
#include "bindings/mix_streams.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "mix_streams/mix_streams.h"

namespace mamba3::bindings {
namespace {

mix::Params describe(const Tensor& h, const Tensor& x, const Tensor& y) {
  return {.batch = x.size(0),
          .seqlen = x.size(1),
          .channels = x.size(3),
          .streams = static_cast<int>(x.size(2)),
          .h = view_of<4>(h),
          .x = view_of<4>(x),
          .y = view_of<4>(y)};
}

}  // namespace

Tensor mix_streams(Tensor h, Tensor x, ScalarType out_dtype) {
  const OnCard card(x);
  const Tensor y = compact_like(x, out_dtype);
  check_launch("mix_streams", mix::launch_forward(describe(h, x, y), card.stream));
  return y;
}

std::vector<Tensor> mix_streams_backward(Tensor dy, Tensor h, Tensor x, bool wants_dh, bool wants_dx) {
  const OnCard card(x);
  mix::Params params = describe(h, x, dy);
  std::vector<Tensor> gradients;
  if (wants_dh) params.dh = view_of<4>(gradients.emplace_back(compact_like(h)));
  if (wants_dx) params.dx = view_of<4>(gradients.emplace_back(compact_like(x)));
  check_launch("mix_streams_backward", mix::launch_backward(params, card.stream));
  return gradients;
}

}  // namespace mamba3::bindings
#endif
