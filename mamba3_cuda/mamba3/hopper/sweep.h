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

// What the backward's sweeps leave for its tile kernel. Indexed by tile, then strand.
struct Records {
  char* tiles;    // a TileRecord each
  float* phases;  // kMaxAngles each, at the tile's start
};

// Gradients of the weights per channel, for the caller to sum over work items: (items, H, R, P), float32 and zeroed.
struct ChannelSums {
  View<4> mimo_v, mimo_z;
  View<4> out;   // of the product of mimo_o and norm_weight
  View<4> skip;  // of D; R is 1
};

struct SweepParams {
  Shape shape;
  Inputs in;
  Options options;
  Boundary boundary;  // the adjoint pass goes from the gradient of the final ssm to that of the initial one
  Rows out;           // y, dz or dv
  Rows dy;
  Records records;
  ChannelSums sums;
  int first_head, heads;  // those that this sweep covers
  Split split;
  CutBuffers cuts;

  // Set by launch_sweep.
  bool after_chain;
  CUtensorMap q_map, k_map, v_map, z_map, dy_map;
};

// Runs the one to three launches that Split describes.
cudaError_t launch_sweep(Pass pass, SweepParams params, cudaStream_t stream);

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
