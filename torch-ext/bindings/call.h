// The tensors of a call of the scan, the step or the layer, by name. The ops take them as a list, and the bits of
// `present` say which fields that list holds.
#pragma once

#include <array>
#include <span>

#include "bindings/tensors.h"

namespace mamba3::bindings {

struct StateTensors {
  OptionalTensor angle, ssm, k, v;

  StateViews views() const;  // a step's `k` may lack its rank axis
};

// The fields of Inputs and then of State in the Python package, in their order. They may lack the axes that a caller
// of `step` may leave out, since views made in Python would cost more than the rest of that call.
struct CallTensors {
  OptionalTensor q, k, v, adt, dt, trap, q_bias, k_bias, angles, mimo_v, mimo_z, mimo_o, z, D, norm_weight;
  StateTensors state;
  OptionalTensor cu_seqlens;

  CallTensors() = default;
  CallTensors(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens);

  std::array<OptionalTensor*, 19> fields();
  // Only a step's call can lack it, and only gradients can lack v.
  bool has_token_axis() const { return !v || v->dim() == 4; }
  Shape shape() const;
  Inputs inputs() const;
};

// Those of a layer that no tensor's shape tells.
struct LayerSizes {
  int64_t headdim, groups, angles;
};

// The projection, which is (B, S, width) or in a step (B, width), the tensors of Mixer in the Python package and those
// of State, in their order.
struct LayerTensors {
  OptionalTensor projected, dt_bias, B_weight, C_weight, B_bias, C_bias, D, mimo_x, mimo_z, mimo_o, norm_weight;
  StateTensors state;

  LayerTensors(std::vector<Tensor> tensors, int64_t present);

  // The `present` of a list without a state.
  static int64_t present_in(bool is_mimo, bool has_norm);

  std::array<OptionalTensor*, 15> fields();
  // As a dense batch.
  Shape shape(const LayerSizes& sizes) const;
  // Only the parameters that the scan reads as they are.
  Inputs inputs(int64_t headdim) const;
};

// Replaces each field whose bit is set in `wanted` by a new, compact tensor like it, and clears the others.
std::vector<Tensor> allocate_gradients(std::span<OptionalTensor* const> fields, int64_t wanted);

}  // namespace mamba3::bindings
