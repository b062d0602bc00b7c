// Mamba-1's selective scan. For each channel, with dt = softplus(delta + delta_bias):
//
//   h_t = exp(dt_t A) h_t-1 + dt_t u_t B_t          y_t = (C_t . h_t + D u_t) silu(z_t)
//
// A block takes a strip of 32 channels through the sequence, a tile of 64 tokens at a time.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "common/view.h"

namespace mamba3::selective {

// The fake operator in _selective/operators.py repeats these three.
constexpr int kStrip = 32;
constexpr int kTile = 64;
constexpr int kStateStep = 4;  // the state is padded to a multiple of this

struct Shape {
  int64_t batch, dim, length, groups;
  int d_state;

  constexpr int64_t group_channels() const { return dim / groups; }
  constexpr int64_t group_strips() const { return ceil_div<int64_t>(group_channels(), kStrip); }
  constexpr int64_t strips() const { return groups * group_strips(); }
  // An empty sequence has one, through which the state passes.
  constexpr int64_t tiles() const { return std::max<int64_t>(1, ceil_div<int64_t>(length, kTile)); }
  constexpr int padded_states() const { return ceil_div(d_state, kStateStep) * kStateStep; }
  constexpr int64_t padded_length() const { return ceil_div<int64_t>(length, 4) * 4; }
  // The state that enters each tile: (batch, strips, tiles, padded states, kStrip).
  constexpr int64_t checkpoint_floats() const { return batch * strips() * tiles() * padded_states() * kStrip; }
};

// B or C, in one of its two forms.
struct Side {
  View<4> varying;   // (batch, G, N, L)
  View<2> constant;  // (dim, N)
};

// Also the gradients, which are dense: those of u, delta and z are channel-last if their inputs are, and
// those of a varying B and C have the padded length.
struct Inputs {
  View<3> u, delta, z;  // (batch, dim, L), of one type
  View<2> A;
  Side B, C;
  View<1> D, delta_bias;
  View<3> initial_state;
};

// Either, both or neither. With cu_seqlens the batch is 1, and the initial and last states and their gradients are
// float32 with a row for each sequence. The kernels write no row of an empty sequence.
struct Packing {
  View<2> seq_idx;     // (batch, L)
  View<1> cu_seqlens;  // (sequences + 1,)
  int sequences;

  constexpr explicit operator bool() const { return seq_idx || cu_seqlens; }
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  Packing packing;
  bool softplus;
  View<3> y, last_state;
  float* checkpoints;  // null unless a backward will follow
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  Packing packing;
  bool softplus;
  const float* checkpoints;
  View<3> dy, dlast_state;
  Inputs gradients;
};

int64_t forward_workspace_floats(const Shape& shape, int sm_count);
cudaError_t launch_forward(const ForwardParams& params, int sm_count, float* workspace, cudaStream_t stream);

int64_t backward_workspace_floats(const BackwardParams& params, int sm_count);
cudaError_t launch_backward(const BackwardParams& params, int sm_count, float* workspace, cudaStream_t stream);

}  // namespace mamba3::selective
