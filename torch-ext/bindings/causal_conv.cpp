#if defined(CUDA_KERNEL)
#include "bindings/causal_conv.h"

#include <torch/csrc/stable/ops.h>

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "causal_conv/causal_conv.h"

namespace mamba3::bindings {
namespace {

Tensor empty_signal(const Tensor& like, bool channels_last) {
  if (!channels_last) return compact_like(like);
  return torch::stable::transpose(empty(like, {like.size(0), like.size(2), like.size(1)}), 1, 2);
}

// The tensor itself, unless its innermost axis is not the one that the kernel's lanes run along.
Tensor in_layout(const Tensor& signal, bool channels_last) {
  const int axis = channels_last ? 1 : 2;
  if (signal.stride(axis) == 1 || (channels_last && signal.size(axis) == 1)) return signal;
  Tensor copy = empty_signal(signal, channels_last);
  torch::stable::copy_(copy, signal);
  return copy;
}

conv::Filter filter_of(const Tensor& weight, const OptionalTensor& bias, bool silu, int64_t dilation) {
  const int64_t width = weight.size(1);
  STD_TORCH_CHECK(width >= 2 && width <= conv::kMaxWidth && dilation >= 1 && dilation <= (1 << 30) / (width - 1),
                  "mamba3: no kernel takes a width of ", width, " with a dilation of ", dilation);
  return {view_of<2>(weight), view_of<1>(bias), static_cast<int>(width), static_cast<int>(dilation), silu};
}

// Leaves in x and the history the tensors that the result points into.
conv::Params describe(Tensor& x, const conv::Filter& filter, OptionalTensor& history, const OptionalTensor& seq_idx,
                      bool channels_last) {
  STD_TORCH_CHECK(channels_last || filter.dilation == 1, "mamba3: a dilation needs channels_last");
  x = in_layout(x, channels_last);
  if (history && channels_last) history = in_layout(*history, true);
  return {.batch = x.size(0),
          .channels = x.size(1),
          .seqlen = static_cast<int>(x.size(2)),
          .channels_last = channels_last,
          .filter = filter,
          .seq_idx = view_of<2>(seq_idx),
          .x = {view_of<3>(x), view_of<3>(history)}};
}

}  // namespace

Tensor causal_conv(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor history, OptionalTensor seq_idx,
                   bool silu, bool channels_last, int64_t dilation) {
  const OnCard card(x);
  conv::Params params = describe(x, filter_of(weight, bias, silu, dilation), history, seq_idx, channels_last);
  const Tensor y = empty_signal(x, channels_last);
  params.y.tokens = view_of<3>(y);
  check_launch("causal_conv", conv::launch_forward(params, card.device.sm_count, card.stream));
  return y;
}

std::vector<Tensor> causal_conv_backward(Tensor dy, Tensor x, Tensor weight, OptionalTensor bias,
                                         OptionalTensor history, OptionalTensor seq_idx, bool silu, bool channels_last,
                                         int64_t dilation) {
  const OnCard card(x);
  conv::Params params = describe(x, filter_of(weight, bias, silu, dilation), history, seq_idx, channels_last);
  dy = in_layout(dy, channels_last);
  params.y.tokens = view_of<3>(dy);

  std::vector<Tensor> gradients{empty_signal(x, channels_last), compact_like(weight)};
  params.dx.tokens = view_of<3>(gradients[0]);
  PartialSums& sums = params.sums;
  const int width = params.filter.width;
  for (int back = 0; back < width; ++back) {
    sums.totals[back] = view_of<1>(torch::stable::select(gradients[1], 1, width - 1 - back));
  }
  if (bias) sums.totals[width] = view_of<1>(gradients.emplace_back(empty(*bias, {params.channels})));
  if (history) params.dx.history = view_of<3>(gradients.emplace_back(empty_signal(*history, channels_last)));

  sums.parts = conv::count_parts(params, card.device.sm_count);
  sums.planes = width + 1;
  sums.columns = params.channels;
  const Tensor workspace = empty(x, {sums.size()}, ScalarType::Float);
  sums.data = static_cast<float*>(workspace.data_ptr());
  check_launch("causal_conv_backward", conv::launch_backward(params, card.device.sm_count, card.stream));
  return gradients;
}

Tensor causal_conv_update(Tensor x, Tensor state, Tensor weight, OptionalTensor bias, bool silu,
                          OptionalTensor positions, OptionalTensor slots, int64_t dilation) {
  const OnCard card(x);
  const Tensor y = empty_signal(x, true);
  const conv::UpdateParams params{.batch = x.size(0),
                                  .channels = x.size(1),
                                  .rows = state.size(0),
                                  .seqlen = static_cast<int>(x.size(2)),
                                  .state_length = static_cast<int>(state.size(2)),
                                  .filter = filter_of(weight, bias, silu, dilation),
                                  .x = view_of<3>(x),
                                  .y = view_of<3>(y),
                                  .state = view_of<3>(state),
                                  .slots = view_of<1>(slots),
                                  .positions = view_of<1>(positions)};
  check_launch("causal_conv_update", conv::launch_update(params, card.stream));
  return y;
}

}  // namespace mamba3::bindings
#endif
