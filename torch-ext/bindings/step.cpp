// The decode step: fill in the parameters and launch. It allocates nothing and copies nothing.
#if defined(CUDA_KERNEL)
#include "mamba3/step/step.h"

#include <algorithm>

#include "bindings/tensors.h"
#include "mamba3/step/geometry.h"
#include "torch_binding.h"

namespace mamba3::bindings {
namespace {

// The tensor's axes become those of the view for which `has_axis` holds. The others broadcast.
template <int kDims>
View<kDims> view_with_axes(const OptionalTensor& tensor, const bool (&has_axis)[kDims]) {
  if (!tensor) return {};
  STD_TORCH_CHECK(tensor->dim() == std::ranges::count(has_axis, true), "mamba3: a tensor has the wrong number of axes");
  View<kDims> view{.data = tensor->data_ptr(), .element = element_of(*tensor)};
  const int64_t* stride = tensor->strides().data();
  for (int axis = 0; axis < kDims; ++axis) view.stride[axis] = has_axis[axis] ? *stride++ : 0;
  return view;
}

}  // namespace

void portable_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                   bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                   OptionalTensor out_slots, OptionalTensor seed) {
  const CallTensors call(tensors, present, std::nullopt);
  const OnCard card(*call.v);
  const Shape shape = call.shape();
  STD_TORCH_CHECK(shape.seqlen <= step::kMaxDraft, "mamba3: a draft has at most ", step::kMaxDraft, " tokens");
  const bool stores_every_token = out_slots && out_slots->dim() == 2;
  const step::StepParams params{
      .shape = shape,
      .in = call.inputs(),
      .options = {interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps)},
      .pool = StateTensors{angle, ssm, k, v}.views(),
      .rows = ssm.size(0),
      .slots = view_of<1>(slots),
      .seed = view_with_axes(seed, {seed && seed->dim() == 1}),
      .out_slots = view_with_axes(out_slots, {true, stores_every_token}),
      .stores_every_token = stores_every_token,
      .y = view_with_axes(y, {true, y.dim() - keep_ranks == 4, keep_ranks, true, true}),
  };
  check_launch("step", step::launch_step(params, card.device, card.stream));
}

}  // namespace mamba3::bindings
#endif
