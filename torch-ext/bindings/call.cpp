#if defined(CUDA_KERNEL)
#include "bindings/call.h"

#include <bit>

namespace mamba3::bindings {
namespace {

// Bits of `present`.
constexpr int64_t kRequiredOfCall = 0b111111;
constexpr int64_t kRequiredOfLayer = 0b1111111, kMimoOfLayer = 0b111 << 7, kNormOfLayer = 1 << 10;

void hand_out(std::vector<Tensor>& tensors, int64_t present, int64_t required,
              std::span<OptionalTensor* const> fields) {
  STD_TORCH_CHECK((present & required) == required && std::popcount<uint64_t>(present) == std::ssize(tensors),
                  "mamba3: `present` does not describe `tensors`");
  auto next = tensors.begin();
  for (OptionalTensor* field : fields) {
    if (present & 1) *field = std::move(*next++);
    present >>= 1;
  }
}

// (H, R, size), or without R.
View<3> per_rank(const OptionalTensor& x) { return view_with_axes(x, {true, has_axes(x, 3), true}); }

// (H, P), or without P.
View<2> skip_of(const OptionalTensor& D) { return view_with_axes(D, {true, has_axes(D, 2)}); }

// (H, P), or flat.
View<2> norm_weight_of(const OptionalTensor& tensor, int64_t headdim) {
  const bool is_flat = has_axes(tensor, 1);
  View<2> view = view_with_axes(tensor, {!is_flat, true});
  if (is_flat) view.stride[0] = headdim * view.stride[1];
  return view;
}

}  // namespace

StateViews StateTensors::views() const {
  return {view_of<3>(angle), view_of<4>(ssm), view_with_axes(k, {true, has_axes(k, 4), true, true}), view_of<3>(v)};
}

CallTensors::CallTensors(std::vector<Tensor> tensors, int64_t present, OptionalTensor bounds)
    : cu_seqlens(std::move(bounds)) {
  hand_out(tensors, present, kRequiredOfCall, fields());
}

std::array<OptionalTensor*, 19> CallTensors::fields() {
  return {&q,      &k,      &v, &adt, &dt,          &trap,        &q_bias,    &k_bias,  &angles, &mimo_v,
          &mimo_z, &mimo_o, &z, &D,   &norm_weight, &state.angle, &state.ssm, &state.k, &state.v};
}

Shape CallTensors::shape() const {
  const auto keys = q->sizes(), values = v->sizes();
  const bool tokens = has_token_axis(), ranks = std::ssize(keys) == 4 + tokens;
  return {.batch = values[0],
          .seqlen = tokens ? values[1] : 1,
          .sequences = cu_seqlens ? cu_seqlens->size(0) - 1 : values[0],
          .packed = cu_seqlens.has_value(),
          .heads = static_cast<int>(values[1 + tokens]),
          .groups = static_cast<int>(keys[1 + tokens + ranks]),
          .headdim = static_cast<int>(values.back()),
          .d_state = static_cast<int>(keys.back()),
          .angles = angles ? static_cast<int>(angles->sizes().back()) : 0,
          .rank = ranks ? static_cast<int>(keys[1 + tokens]) : 1,
          .dtype = dtype_of(*v)};
}

Inputs CallTensors::inputs() const {
  const bool tokens = has_token_axis();
  const auto keys = [&](const OptionalTensor& x) {
    return view_with_axes(x, {true, tokens, has_axes(x, 4 + tokens), true, true});
  };
  const auto values = [&](const OptionalTensor& x) { return view_with_axes(x, {true, tokens, false, true, true}); };
  const auto scalars = [&](const OptionalTensor& x) { return view_with_axes(x, {true, true, tokens}); };
  return {.q = keys(q),
          .k = keys(k),
          .v = values(v),
          .z = values(z),
          .adt = scalars(adt),
          .dt = scalars(dt),
          .trap = scalars(trap),
          .angles = view_with_axes(angles, {true, tokens, has_axes(angles, 3 + tokens), true}),
          .q_bias = per_rank(q_bias),
          .k_bias = per_rank(k_bias),
          .mimo_v = per_rank(mimo_v),
          .mimo_z = per_rank(mimo_z),
          .mimo_o = per_rank(mimo_o),
          .D = skip_of(D),
          .norm_weight = v && norm_weight ? norm_weight_of(norm_weight, v->sizes().back()) : view_of<2>(norm_weight),
          .cu_seqlens = view_of<1>(cu_seqlens)};
}

LayerTensors::LayerTensors(std::vector<Tensor> tensors, int64_t present) {
  hand_out(tensors, present, kRequiredOfLayer, fields());
}

int64_t LayerTensors::present_in(bool is_mimo, bool has_norm) {
  return kRequiredOfLayer | is_mimo * kMimoOfLayer | has_norm * kNormOfLayer;
}

std::array<OptionalTensor*, 15> LayerTensors::fields() {
  return {&projected, &dt_bias, &B_weight,    &C_weight,    &B_bias,    &C_bias,  &D,      &mimo_x,
          &mimo_z,    &mimo_o,  &norm_weight, &state.angle, &state.ssm, &state.k, &state.v};
}

Shape LayerTensors::shape(const LayerSizes& sizes) const {
  const auto tokens = projected->sizes(), biases = B_bias->sizes();
  return {.batch = tokens[0],
          .seqlen = tokens.size() == 3 ? tokens[1] : 1,
          .sequences = tokens[0],
          .packed = false,
          .heads = static_cast<int>(biases[0]),
          .groups = static_cast<int>(sizes.groups),
          .headdim = static_cast<int>(sizes.headdim),
          .d_state = static_cast<int>(biases[2]),
          .angles = static_cast<int>(sizes.angles),
          .rank = static_cast<int>(biases[1]),
          .dtype = dtype_of(*projected)};
}

Inputs LayerTensors::inputs(int64_t headdim) const {
  return {.q_bias = per_rank(C_bias),
          .k_bias = per_rank(B_bias),
          .mimo_v = per_rank(mimo_x),
          .mimo_z = per_rank(mimo_z),
          .mimo_o = per_rank(mimo_o),
          .D = skip_of(D),
          .norm_weight = norm_weight_of(norm_weight, headdim)};
}

std::vector<Tensor> allocate_gradients(std::span<OptionalTensor* const> fields, int64_t wanted) {
  std::vector<Tensor> results;
  for (OptionalTensor* field : fields) {
    if (wanted & 1) {
      STD_TORCH_CHECK(field->has_value(), "mamba3: a gradient is wanted for an absent input");
      results.push_back(compact_like(**field));
    }
    *field = wanted & 1 ? OptionalTensor(results.back()) : std::nullopt;
    wanted >>= 1;
  }
  return results;
}

}  // namespace mamba3::bindings
#endif
