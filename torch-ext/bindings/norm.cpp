#if defined(CUDA_KERNEL)
#include "bindings/norm.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "norm/rms_norm.h"

namespace mamba3::bindings {
namespace {

// Tensors are (tokens, groups, size). Beside a weight of one axis they are (..., size) with one group, which spares
// the caller a view of each.
class Layout {
 public:
  explicit Layout(const Tensor& weight) : is_grouped_(weight.dim() == 3) {}

  // Replaces the tensor by a copy if the kernels cannot read it in place.
  norm::Groups readable(Tensor& tensor) const {
    return view(tensor = is_grouped_ || tensor.is_contiguous() ? with_aligned_rows(tensor, norm::kPack)
                                                               : compact_copy(tensor));
  }
  norm::Groups readable(OptionalTensor& tensor) const { return tensor ? readable(*tensor) : norm::Groups{}; }

  // Appends an empty tensor shaped like `like`.
  norm::Groups append(std::vector<Tensor>& results, const Tensor& like, std::optional<ScalarType> dtype = {}) const {
    return view(results.emplace_back(compact_like(like, dtype)));
  }

 private:
  norm::Groups view(const Tensor& tensor) const {
    if (is_grouped_) return view_of<3>(tensor);
    return {tensor.data_ptr(), {tensor.dim() > 1 ? tensor.sizes().back() : 0, 0, 1}, element_of(tensor)};
  }

  bool is_grouped_;
};

norm::Params describe(const Tensor& x, Tensor& weight, OptionalTensor& bias, OptionalTensor& z, float true_size,
                      float eps, bool norm_before_gate, bool centered) {
  const Layout layout(weight);
  const int64_t size = x.sizes().back();
  STD_TORCH_CHECK(size > 0 && size <= norm::kMaxGroupSize && size % norm::kPack == 0,
                  "mamba3: no kernel takes groups of ", size, " channels");
  return {.tokens = x.numel() / weight.numel(),
          .groups = static_cast<int>(weight.numel() / size),
          .group_size = static_cast<int>(size),
          .true_size = true_size,
          .eps = eps,
          .norm_before_gate = norm_before_gate,
          .centered = centered,
          .weight = layout.readable(weight),
          .bias = layout.readable(bias),
          .z = layout.readable(z)};
}

}  // namespace

std::vector<Tensor> rms_norm(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor z, OptionalTensor residual,
                             std::optional<ScalarType> stream_dtype, int64_t true_size, double eps,
                             bool norm_before_gate, bool centered) {
  const OnCard card(x);
  const Layout layout(weight);
  norm::ForwardParams params{describe(x, weight, bias, z, true_size, eps, norm_before_gate, centered)};
  params.x = layout.readable(x);
  params.residual = layout.readable(residual);
  std::vector<Tensor> results;
  params.y = layout.append(results, x);
  if (stream_dtype) params.sum = layout.append(results, x, stream_dtype);
  check_launch("rms_norm", norm::launch_forward(params, card.device.major >= 9, card.stream));
  return results;
}

std::vector<Tensor> rms_norm_backward(Tensor dy, OptionalTensor dsum, Tensor sum, Tensor weight, OptionalTensor bias,
                                      OptionalTensor z, bool wants_dresidual, int64_t true_size, double eps,
                                      bool norm_before_gate, bool centered) {
  const OnCard card(dy);
  const Layout layout(weight);
  norm::BackwardParams params{describe(dy, weight, bias, z, true_size, eps, norm_before_gate, centered)};
  params.y = layout.readable(dy);
  params.sum = layout.readable(sum);
  params.dsum = layout.readable(dsum);

  std::vector<Tensor> gradients;
  params.dx = layout.append(gradients, dy);
  PartialSums& sums = params.sums;
  const auto add_plane = [&](const Tensor& parameter) {
    const norm::Groups gradient = layout.append(gradients, parameter);
    sums.totals[sums.planes++] = {gradient.data, {1}, gradient.element};
  };
  add_plane(weight);
  if (bias) add_plane(*bias);
  if (z) params.dz = layout.append(gradients, *z);
  if (wants_dresidual) params.dresidual = layout.append(gradients, sum);

  sums.parts = norm::count_parts(params, card.device.sm_count);
  sums.columns = weight.numel();
  const Tensor workspace = empty(dy, {sums.size()}, ScalarType::Float);
  sums.data = static_cast<float*>(workspace.data_ptr());
  check_launch("rms_norm_backward", norm::launch_backward(params, card.stream));
  return gradients;
}

}  // namespace mamba3::bindings
#endif
