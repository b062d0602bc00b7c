#if defined(CUDA_KERNEL)
#include "bindings/ssd.h"

#include "bindings/card.h"
#include "bindings/tensors.h"
#include "ssd/discretize.h"

namespace mamba3::bindings {
namespace {

ssd::Discretization describe(const Tensor& dt, const Tensor& A, const OptionalTensor& bias, bool softplus, float low,
                             float high) {
  return {dt.size(0), dt.size(1), dt.size(2), view_of<3>(dt), view_of<1>(A), view_of<1>(bias), softplus, low, high};
}

}  // namespace

std::tuple<Tensor, Tensor> discretize(Tensor dt, Tensor A, OptionalTensor bias, bool softplus, double low,
                                      double high) {
  const OnCard card(dt);
  const ssd::Discretization in = describe(dt, A, bias, softplus, low, high);
  const Tensor step = empty(dt, {in.batch, in.heads, in.seqlen}, ScalarType::Float);
  const Tensor adt = empty(step, {in.batch, in.heads, in.seqlen});
  check_launch("discretize", ssd::launch_forward({in, view_of<3>(step), view_of<3>(adt)}, card.stream));
  return {step, adt};
}

std::vector<Tensor> discretize_backward(Tensor dstep, Tensor dadt, Tensor dt, Tensor A, OptionalTensor bias,
                                        bool softplus, double low, double high) {
  const OnCard card(dt);
  const ssd::Discretization in = describe(dt, A, bias, softplus, low, high);
  std::vector<Tensor> gradients{empty(dt, {in.batch, in.seqlen, in.heads}), empty(A, {in.heads})};
  PartialSums sums{.parts = ssd::count_parts(in), .columns = in.heads, .planes = 2};
  sums.totals[0] = view_of<1>(gradients[1]);
  if (bias) sums.totals[1] = view_of<1>(gradients.emplace_back(empty(*bias, {in.heads})));
  const Tensor workspace = empty(dt, {sums.size()}, ScalarType::Float);
  sums.data = static_cast<float*>(workspace.data_ptr());
  const ssd::BackwardParams params{in, view_of<3>(dstep), view_of<3>(dadt), view_of<3>(gradients[0]), sums};
  check_launch("discretize_backward", ssd::launch_backward(params, card.stream));
  return gradients;
}

}  // namespace mamba3::bindings
#endif
