// The sweep kernel, as its launchers see it. sweep.cuh explains it.
#pragma once

#include <cuda.h>

#include "mamba3/api.h"
#include "mamba3/hopper/schedule.h"

namespace mamba3::hopper {

enum class Pass {
  kForward,  // y
  kReplay,   // the forward again, back through the gate and the norm: dz, and records of S and dY
  kAdjoint,  // from the last tile to the first: dv, and records of dS
};

struct SweepParams {
  Shape shape;
  Inputs in;
  Options options;
  Boundary boundary;  // the adjoint pass goes from the gradient of the final ssm to that of the initial one
  Rows out;           // y, dz or dv
  Rows dy;
  Records records;
  ChannelSums sums;       // the pass fills in those that it can
  int first_head, heads;  // those that this sweep covers
  Split split;
  CutBuffers cuts;

  // Set by launch_sweep.
  bool after_chain;
  CUtensorMap q_map, k_map, v_map, z_map, dy_map, out_map;
};

// Runs the one to three launches that Split describes, and fills in the last fields of `params` for them.
cudaError_t launch_sweep(Pass pass, SweepParams& params, cudaStream_t stream);

// The kernel for one configuration. Defined in sweep.cuh and compiled in instances/.
template <DType kDType, int N, Pass kPass>
const void* sweep_kernel_of_rank(int rank);

template <class Visit>
auto with_type_and_size(const Shape& shape, Visit visit) {
  const auto with_size = [&]<DType kDType>() {
    return shape.d_state == 64 ? visit.template operator()<kDType, 64>() : visit.template operator()<kDType, 128>();
  };
  return shape.dtype == DType::kBFloat16 ? with_size.template operator()<DType::kBFloat16>()
                                         : with_size.template operator()<DType::kFloat16>();
}

constexpr int kSweepThreads = 512;

}  // namespace mamba3::hopper
