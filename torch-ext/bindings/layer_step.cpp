// The layer's decode step: the step kernel on views of the projection. It allocates nothing and copies nothing.
#if defined(CUDA_KERNEL)
#include "bindings/layer_step.h"

#include "bindings/step.h"
#include "mamba3/layer/prologue.h"

namespace mamba3::bindings {
namespace {

// Views of the columns of a (B, width) or (B, S, width) tensor, each from the column `first` on.
class ColumnViews {
 public:
  explicit ColumnViews(const OptionalTensor& x) : all_(view_with_axes(x, {true, has_axes(x, 3), true})) {}

  // (B, S, ranks, heads, length)
  Rows rows(int64_t first, int ranks, int heads, int length) const {
    const int64_t step = all_.stride[2];
    return {
        static_cast<char*>(all_.data) + first * step * bytes_of(all_.element),
        {all_.stride[0], all_.stride[1], ranks > 1 ? heads * length * step : 0, heads > 1 ? length * step : 0, step},
        all_.element};
  }

  // (B, H, S)
  View<3> scalars(int64_t first, int heads) const {
    const Rows x = rows(first, 1, heads, 1);
    return {x.data, {x.stride[0], x.stride[3], x.stride[1]}, x.element};
  }

  // (B, S, 1, A)
  View<4> angles(int64_t first, int count) const {
    const Rows x = rows(first, 1, 1, count);
    return {count ? x.data : nullptr, {x.stride[0], x.stride[1], 0, x.stride[4]}, x.element};
  }

 private:
  View<3> all_;
};

Inputs inputs_of(const LayerTensors& tensors, const Shape& s) {
  const layer::Columns columns(s);
  const ColumnViews projected(tensors.projected);
  Inputs in = tensors.inputs(s.headdim);
  in.z = projected.rows(columns.z, 1, s.heads, s.headdim);
  in.v = projected.rows(columns.x, 1, s.heads, s.headdim);
  in.k = projected.rows(columns.B, s.rank, s.groups, s.d_state);
  in.q = projected.rows(columns.C, s.rank, s.groups, s.d_state);
  in.dt = projected.scalars(columns.dt, s.heads);
  in.adt = projected.scalars(columns.A, s.heads);
  in.trap = projected.scalars(columns.trap, s.heads);
  in.angles = projected.angles(columns.angles, s.angles);
  return in;
}

struct LayerSettings {
  LayerSizes sizes;
  bool is_mimo, has_norm, softplus_rate;
  double B_eps, C_eps, norm_eps, A_floor;
};

bool run_layer_step(bool is_checked, std::vector<Tensor>& list, const LayerSettings& layer,
                    const StepTargets& targets) {
  const LayerSizes& sizes = layer.sizes;
  const int64_t present = LayerTensors::present_in(layer.is_mimo, layer.has_norm);
  // The step's own settings never start with a negative number.
  if (!is_known(is_checked, {-1, sizes.headdim, sizes.groups, sizes.angles, present}, list, targets)) return false;

  const LayerTensors tensors(std::move(list), present);
  const Shape s = tensors.shape(sizes);
  launch_step({.shape = s,
               .in = inputs_of(tensors, s),
               .options = {.interleaved = !layer.is_mimo,
                           .squash_angles = true,
                           .norm_eps = static_cast<float>(layer.norm_eps)},
               .y = ColumnViews(targets.y).rows(0, 1, s.heads, s.headdim),
               .activations = {.q_weight = view_of<1>(tensors.C_weight),
                               .k_weight = view_of<1>(tensors.B_weight),
                               .dt_bias = view_of<1>(tensors.dt_bias),
                               .q_eps = static_cast<float>(layer.C_eps),
                               .k_eps = static_cast<float>(layer.B_eps),
                               .least_rate = static_cast<float>(layer.A_floor),
                               .softplus_rate = layer.softplus_rate}},
              targets);
  return true;
}

}  // namespace

void layer_step(std::vector<Tensor> tensors, int64_t headdim, int64_t ngroups, int64_t num_angles, bool is_mimo,
                bool has_norm, bool softplus_rate, double B_eps, double C_eps, double norm_eps, double A_floor,
                Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots, OptionalTensor out_slots,
                OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring, OptionalTensor positions,
                int64_t window, int64_t draft) {
  run_layer_step(true, tensors,
                 {{headdim, ngroups, num_angles}, is_mimo, has_norm, softplus_rate, B_eps, C_eps, norm_eps, A_floor},
                 {{angle, ssm, k, v}, y, slots, out_slots, seed, cu_seqlens, ring, positions, window, draft});
}

bool repeat_layer_step(std::vector<Tensor> tensors, int64_t headdim, int64_t ngroups, int64_t num_angles, bool is_mimo,
                       bool has_norm, bool softplus_rate, double B_eps, double C_eps, double norm_eps, double A_floor,
                       Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                       OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                       OptionalTensor positions, int64_t window, int64_t draft) {
  return run_layer_step(
      false, tensors,
      {{headdim, ngroups, num_angles}, is_mimo, has_norm, softplus_rate, B_eps, C_eps, norm_eps, A_floor},
      {{angle, ssm, k, v}, y, slots, out_slots, seed, cu_seqlens, ring, positions, window, draft});
}

}  // namespace mamba3::bindings
#endif
