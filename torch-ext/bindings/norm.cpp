#if defined(CUDA_KERNEL)
#include "bindings/norm.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "norm/rms_norm.h"

namespace mamba3::bindings {
namespace {

// Replaces the tensor by a copy if the kernels cannot read it in place.
norm::Groups readable(Tensor& tensor) { return view_of<3>(tensor = with_aligned_rows(tensor, norm::kPack)); }
norm::Groups readable(OptionalTensor& tensor) { return tensor ? readable(*tensor) : norm::Groups{}; }

// Appends an empty tensor shaped like `like`.
norm::Groups append(std::vector<Tensor>& results, const Tensor& like, std::optional<ScalarType> dtype = std::nullopt) {
  return view_of<3>(results.emplace_back(compact_like(like, dtype)));
}

norm::Params describe(const Tensor& x, Tensor& weight, OptionalTensor& bias, OptionalTensor& z, float true_size,
                      float eps, bool norm_before_gate) {
  const int64_t size = x.size(2);
  STD_TORCH_CHECK(size > 0 && size <= norm::kMaxGroupSize && size % norm::kPack == 0,
                  "mamba3: no kernel takes groups of ", size, " channels");
  return {.tokens = x.size(0),
          .groups = static_cast<int>(x.size(1)),
          .group_size = static_cast<int>(size),
          .true_size = true_size,
          .eps = eps,
          .norm_before_gate = norm_before_gate,
          .weight = readable(weight),
          .bias = readable(bias),
          .z = readable(z)};
}

}  // namespace

std::vector<Tensor> rms_norm(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor z, OptionalTensor residual,
                             std::optional<ScalarType> stream_dtype, int64_t true_size, double eps,
                             bool norm_before_gate) {
  const OnCard card(x);
  norm::ForwardParams params{describe(x, weight, bias, z, true_size, eps, norm_before_gate)};
  params.x = readable(x);
  params.residual = readable(residual);
  std::vector<Tensor> results;
  params.y = append(results, x);
  if (stream_dtype) params.sum = append(results, x, stream_dtype);
  check_launch("rms_norm", norm::launch_forward(params, card.stream));
  return results;
}

std::vector<Tensor> rms_norm_backward(Tensor dy, OptionalTensor dsum, Tensor sum, Tensor weight, OptionalTensor bias,
                                      OptionalTensor z, bool wants_dresidual, int64_t true_size, double eps,
                                      bool norm_before_gate) {
  const OnCard card(dy);
  norm::BackwardParams params{describe(dy, weight, bias, z, true_size, eps, norm_before_gate)};
  params.y = readable(dy);
  params.sum = readable(sum);
  params.dsum = readable(dsum);

  std::vector<Tensor> gradients;
  params.dx = append(gradients, dy);
  PartialSums& sums = params.sums;
  const auto add_plane = [&](const Tensor& parameter) {
    const norm::Groups gradient = append(gradients, parameter);
    sums.totals[sums.planes++] = {gradient.data, {1}, gradient.element};
  };
  add_plane(weight);
  if (bias) add_plane(*bias);
  if (z) params.dz = append(gradients, *z);
  if (wants_dresidual) params.dresidual = append(gradients, sum);

  sums.parts = norm::count_parts(params, card.device.sm_count);
  sums.columns = weight.numel();
  const Tensor workspace = empty(dy, {sums.size()}, ScalarType::Float);
  sums.data = static_cast<float*>(workspace.data_ptr());
  check_launch("rms_norm_backward", norm::launch_backward(params, card.stream));
  return gradients;
}

}  // namespace mamba3::bindings
#endif
