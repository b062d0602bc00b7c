// The fragment kernels, as their launchers see them.
#pragma once

#include "mamba3/fragments/spec.h"
#include "mamba3/scan/backward.h"
#include "mamba3/scan/sweep.h"

namespace mamba3::fragments {

// What the kernels would otherwise keep working out from the shape.
struct Sizes {
  int panels, turned_panels;
  uint32_t record_bytes;

  // For unrolled loops: the compiler sees that the first is always there.
  constexpr bool has_panel(int panel) const { return panel == 0 || panel < panels; }

  static constexpr Sizes of(const Shape& shape, const Records& records) {
    return {scan::panels(shape), fragments::turned_panels(shape),
            uint32_t(fragments::record_bytes(shape, records.with_states))};
  }
};

struct SweepParams : SweepJob {
  Sizes sizes;
  int strands;
  uint32_t prefetch_mask;  // so many other heads share in calling q and k into L2
  Arranged arranged;
  bool stages_y;       // `out` takes Y in float32, for the gate kernel
  float* norm_sums;    // by record: how the slices of a head share the sums of its norm in the replay
  bool finds_norms;    // this replay only writes those
  bool from_snapshot;  // the initial angle and key are indexed by sequence, and not by slot
};

struct GradientParams : BackwardContext {
  Sizes sizes;
};

struct Kernel {
  const void* function;
  int shared_bytes;
};

// Kernels are compiled for the padded rank R. The ranks that a call lacks are zero.
template <int R>
constexpr bool has_rank(const Shape& shape, int rank) {
  return R <= 2 || rank <= R / 2 || rank < shape.rank;
}

// Calls a lambda that has the padded rank as its template parameter.
template <class Visit>
Kernel with_rank(int rank, Visit visit) {
  return rank == 1   ? visit.template operator()<1>()
         : rank == 2 ? visit.template operator()<2>()
         : rank == 4 ? visit.template operator()<4>()
                     : visit.template operator()<8>();
}

// Defined in sweep.cuh and gradient.cuh, and compiled in instances/.
template <DType kDType, Pass kPass>
Kernel sweep_kernel_of_rank(int rank);

template <DType kDType>
Kernel gradient_kernel_of_rank(int rank);

// Comes before all sweeps.
cudaError_t launch_arrange(const SweepJob& job, const Arranged& arranged, cudaStream_t stream);

}  // namespace mamba3::fragments
