// What the bindings hand to the kernels. Launchers neither allocate nor synchronise.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"
#include "mamba3/shape.h"

namespace mamba3 {

// (B, S, R or 1, G or H, N or P) of the call's type: dense in the last axis. For hopper, rows are aligned to 16 bytes.
using Rows = View<5>;

// Views other than Rows have any strides, and are float32 or of the call's type.
struct Inputs {
  Rows q, k, v, z;
  View<3> adt, dt, trap;           // (B, H, S)
  View<4> angles;                  // (B, S, H or 1, A)
  View<3> q_bias, k_bias;          // (H, R, N)
  View<3> mimo_v, mimo_z, mimo_o;  // (H, R, P)
  View<2> D, norm_weight;          // (H, P or 1)
  View<1> cu_seqlens;
};

struct Options {
  bool interleaved, squash_angles;
  bool keep_ranks;  // y has a rank axis of length R, not 1
  float norm_eps;
  bool tf32 = false;             // the scan may round float32 operands to TF32
  bool batch_invariant = false;  // a sequence's bits in a forward do not depend on the rest of the call
};

struct StateViews {
  View<3> angle;  // (n, H, A), float32
  View<4> ssm;    // (n, H, P, N), of any floating type: dense in the last axis, and aligned in pairs
  View<4> k;      // (n, R, H, N)
  View<3> v;      // (n, H, P)
};

// Where each sequence starts from and where it leaves its state. Either may be absent, and both may be one pool.
struct Boundary {
  StateViews initial, final;
  View<1> slots;      // the row of each sequence, if not its index. Outside [0, rows), the sequence is padding.
  View<1> has_state;  // where false, the row is not read
  int64_t rows;
  View<1> out_slots;  // the row of `final`, if not that of `initial`. Outside [0, rows), the state is dropped.
};

struct ForwardParams {
  Shape shape;
  Inputs in;
  Options options;
  Boundary boundary;
  Rows y;
  void* checkpoints;  // null, or room for scan::Checkpoints
};

struct BackwardParams {
  Shape shape;
  Inputs in;
  Options options;
  StateViews initial;
  Rows dy;
  StateViews dfinal;    // any part may be absent
  Inputs gradients;     // compact, and shaped like `in`; absent where not wanted
  StateViews dinitial;  // likewise
  void* checkpoints;    // null, or what the forward kept
};

}  // namespace mamba3
