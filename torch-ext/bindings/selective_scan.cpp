#if defined(CUDA_KERNEL)
#include "bindings/selective_scan.h"

#include <torch/csrc/stable/ops.h>

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "selective_scan/scan.h"
#include "selective_scan/update.h"

namespace mamba3::bindings {
namespace {

struct ScanTensors {
  Tensor u, delta, A, B, C;
  OptionalTensor D, z, delta_bias, initial_state;

  selective::Shape shape() const {
    for (const int64_t size : u.sizes()) {
      STD_TORCH_CHECK(size <= 1 << 30, "mamba3: u: expected axes of at most 2^30 elements, got ", size);
    }
    const int64_t groups = B.dim() == 4 ? B.size(1) : C.dim() == 4 ? C.size(1) : 1;
    return {u.size(0), u.size(1), u.size(2), groups, static_cast<int>(A.size(1))};
  }

  selective::Inputs views() const {
    const auto side = [](const Tensor& x) {
      return x.dim() == 4 ? selective::Side{.varying = view_of<4>(x)} : selective::Side{.constant = view_of<2>(x)};
    };
    return {
        view_of<3>(u),          view_of<3>(delta),        view_of<3>(z), view_of<2>(A), side(B), side(C), view_of<1>(D),
        view_of<1>(delta_bias), view_of<3>(initial_state)};
  }
};

Tensor dense_like(const Tensor& x) { return compact_like(x); }

// A dense (batch, dim, L) tensor, channel-last if `x` is.
Tensor empty_in_layout_of(const Tensor& x) {
  if (x.stride(1) != 1 || x.stride(2) == 1) return dense_like(x);
  return torch::stable::transpose(empty(x, {x.size(0), x.size(2), x.size(1)}), 1, 2);
}

Tensor floats(const Tensor& like, int64_t count) { return empty(like, {count}, ScalarType::Float); }

selective::Packing packing_of(const OptionalTensor& seq_idx, const OptionalTensor& cu_seqlens,
                              const OptionalTensor& initial_state) {
  const int64_t sequences = cu_seqlens ? cu_seqlens->size(0) - 1 : 0;
  STD_TORCH_CHECK(!cu_seqlens || (sequences >= 1 && sequences <= 1 << 30),
                  "mamba3: cu_seqlens: expected from 1 to 2^30 sequences, got ", sequences);
  STD_TORCH_CHECK(!cu_seqlens || !initial_state || initial_state->scalar_type() == ScalarType::Float,
                  "mamba3: the initial states of packed sequences must be float32");
  return {view_of<2>(seq_idx), view_of<1>(cu_seqlens), static_cast<int>(sequences)};
}

// An empty sequence hands on what enters it, and the kernels overwrite the rows of all others.
void pass_through(Tensor to, const OptionalTensor& from) {
  if (from) {
    torch::stable::copy_(to, *from);
  } else {
    torch::stable::zero_(to);
  }
}

// Mamba-1's one axis of channels becomes a head for each group.
template <int kDims>
View<kDims> by_heads(const OptionalTensor& tensor, int axis, int64_t headdim) {
  if (!tensor || tensor->dim() == kDims) return view_of<kDims>(tensor);
  const View<kDims - 1> plain = view_of<kDims - 1>(tensor);
  View<kDims> view{.data = plain.data, .element = plain.element};
  for (int i = 0; i < kDims; ++i) view.stride[i] = plain.stride[i - (i > axis)];
  view.stride[axis] *= headdim;
  return view;
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> selective_forward(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C,
                                                     OptionalTensor D, OptionalTensor z, OptionalTensor delta_bias,
                                                     OptionalTensor initial_state, bool delta_softplus,
                                                     bool keep_checkpoints, OptionalTensor seq_idx,
                                                     OptionalTensor cu_seqlens) {
  const OnCard card(u);
  const ScanTensors call{u, delta, A, B, C, D, z, delta_bias, initial_state};
  const selective::Shape s = call.shape();
  const selective::Packing packing = packing_of(seq_idx, cu_seqlens, initial_state);
  const Tensor y = empty_in_layout_of(u);
  const Tensor last = empty(u, {cu_seqlens ? packing.sequences : s.batch, s.dim, s.d_state}, ScalarType::Float);
  if (cu_seqlens) pass_through(last, initial_state);
  const Tensor checkpoints = floats(u, keep_checkpoints ? s.checkpoint_floats() : 0);
  const Tensor workspace = floats(u, selective::forward_workspace_floats(s, card.device.sm_count));
  const selective::ForwardParams params{
      .shape = s,
      .in = call.views(),
      .packing = packing,
      .softplus = delta_softplus,
      .y = view_of<3>(y),
      .last_state = view_of<3>(last),
      .checkpoints = keep_checkpoints ? checkpoints.mutable_data_ptr<float>() : nullptr};
  check_launch("selective_scan_fn", selective::launch_forward(params, card.device.sm_count,
                                                              workspace.mutable_data_ptr<float>(), card.stream));
  return {y, last, checkpoints};
}

std::vector<Tensor> selective_backward(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, OptionalTensor D,
                                       OptionalTensor z, OptionalTensor delta_bias, OptionalTensor initial_state,
                                       bool delta_softplus, Tensor checkpoints, Tensor dy, OptionalTensor dlast,
                                       OptionalTensor seq_idx, OptionalTensor cu_seqlens) {
  const OnCard card(u);
  const ScanTensors call{u, delta, A, B, C, D, z, delta_bias, initial_state};
  const selective::Shape s = call.shape();
  STD_TORCH_CHECK(checkpoints.numel() == s.checkpoint_floats() && checkpoints.is_contiguous(),
                  "mamba3: these are not the checkpoints of this call's forward");
  std::vector<Tensor> results;
  const auto gradient = [&](const OptionalTensor& input, const auto& allocate) {
    return input ? OptionalTensor(results.emplace_back(allocate(*input))) : std::nullopt;
  };
  const auto padded_like = [&](const Tensor& x) {
    return x.dim() == 4 ? empty(x, {s.batch, s.groups, s.d_state, s.padded_length()}) : dense_like(x);
  };
  const ScanTensors gradients{*gradient(u, empty_in_layout_of),   *gradient(delta, empty_in_layout_of),
                              *gradient(A, dense_like),           *gradient(B, padded_like),
                              *gradient(C, padded_like),          gradient(D, dense_like),
                              gradient(z, empty_in_layout_of),    gradient(delta_bias, dense_like),
                              gradient(initial_state, dense_like)};
  if (cu_seqlens && initial_state) pass_through(*gradients.initial_state, dlast);
  const selective::BackwardParams params{.shape = s,
                                         .in = call.views(),
                                         .packing = packing_of(seq_idx, cu_seqlens, initial_state),
                                         .softplus = delta_softplus,
                                         .checkpoints = checkpoints.const_data_ptr<float>(),
                                         .dy = view_of<3>(dy),
                                         .dlast_state = view_of<3>(dlast),
                                         .gradients = gradients.views()};
  const int sm_count = card.device.sm_count;
  const Tensor workspace = floats(u, selective::backward_workspace_floats(params, sm_count));
  check_launch("the backward of selective_scan_fn",
               selective::launch_backward(params, sm_count, workspace.mutable_data_ptr<float>(), card.stream));
  for (Tensor& result : results) {
    if (result.dim() == 4 && result.size(3) != s.length)
      result = compact_copy(torch::stable::narrow(result, 3, 0, s.length));
  }
  return results;
}

Tensor selective_update(Tensor state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, OptionalTensor D,
                        OptionalTensor z, OptionalTensor dt_bias, bool dt_softplus,
                        OptionalTensor state_batch_indices) {
  const OnCard card(x);
  const Tensor y = dense_like(x);
  const int64_t groups = B.dim() == 3 ? B.size(1) : 1;
  const int64_t heads = x.dim() == 3 ? x.size(1) : groups, headdim = x.dim() == 3 ? x.size(2) : x.size(1) / groups;
  STD_TORCH_CHECK(heads * headdim <= INT32_MAX / 2, "mamba3: x: expected under 2^30 channels, got ", heads * headdim);
  const selective::UpdateParams params{.batch = x.size(0),
                                       .pool_rows = state.size(0),
                                       .heads = static_cast<int>(heads),
                                       .headdim = static_cast<int>(headdim),
                                       .groups = static_cast<int>(groups),
                                       .d_state = static_cast<int>(state.sizes().back()),
                                       .state = by_heads<4>(state, 1, headdim),
                                       .x = by_heads<3>(x, 1, headdim),
                                       .dt = by_heads<3>(dt, 1, headdim),
                                       .z = by_heads<3>(z, 1, headdim),
                                       .y = by_heads<3>(y, 1, headdim),
                                       .A = by_heads<3>(A, 0, headdim),
                                       .B = by_heads<3>(B, 1, 0),
                                       .C = by_heads<3>(C, 1, 0),
                                       .D = by_heads<2>(D, 0, headdim),
                                       .dt_bias = by_heads<2>(dt_bias, 0, headdim),
                                       .indices = view_of<1>(state_batch_indices),
                                       .softplus = dt_softplus};
  check_launch("selective_state_update", selective::launch_update(params, card.device.major >= 9, card.stream));
  return y;
}

}  // namespace mamba3::bindings
#endif
