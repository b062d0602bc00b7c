// What the binding hands to the step kernel.
#pragma once

#include <initializer_list>

#include "mamba3/api.h"

namespace mamba3::step {

// What the layer does between its projection and the step. With `dt_bias`, q and k come before their norms, `dt` before
// its bias and softplus, and `adt` holds A before its activation, all of the call's type.
struct Activations {
  View<1> q_weight, k_weight;  // (N,)
  View<1> dt_bias;             // (H,)
  float q_eps, k_eps, least_rate;
  bool softplus_rate;  // and otherwise 1 + A from 0 on and 1 / (1 - A) below
};

struct RingParams {
  View<3> entries;  // (rows, H, words): aligned to 16 bytes, and laid out as ring_layout.h says
  View<1> positions;
  int window, draft;  // 0 without a ring
};

// Every view may have any strides and any alignment, the Rows and `pool.ssm` too.
struct StepParams {
  Shape shape;
  Inputs in;
  Options options;
  StateViews pool;
  int64_t rows;  // of the pool
  View<1> slots, seed;
  View<2> out_slots;        // (B, S or 1)
  bool stores_every_token;  // `out_slots` has a token axis
  bool seed_per_sequence;
  int64_t packed_tokens = 0;  // see `pack`
  Rows y;
  Activations activations = {};
  RingParams ring = {};

  // Takes the one row of tokens as drafts with these bounds. `shape` becomes that of a batch of the longest drafts, and
  // a sequence's row of the inputs and of y is the number of its first token.
  void pack(const View<1>& cu_seqlens, int64_t sequences, int64_t longest) {
    packed_tokens = shape.seqlen, in.cu_seqlens = cu_seqlens;
    shape.batch = shape.sequences = sequences, shape.seqlen = longest, shape.packed = true;
    for (Rows* x : {&in.q, &in.k, &in.v, &in.z, &y}) x->stride[0] = x->stride[1];
    for (View<3>* x : {&in.adt, &in.dt, &in.trap}) x->stride[0] = x->stride[2];
    in.angles.stride[0] = in.angles.stride[1];
  }
};

cudaError_t launch_step(const StepParams& params, const Device& device, cudaStream_t stream);

// With no tokens this is a flush, whose only input is `in.mimo_v`, and which alone may have `out_slots`.
cudaError_t launch_ring_step(const StepParams& params, const Device& device, cudaStream_t stream);

}  // namespace mamba3::step
