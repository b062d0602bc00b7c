// Picks each fragment kernel's instance and launches it.
#include <algorithm>
#include <bit>

#include "mamba3/fragments/kernels.h"
#include "mamba3/portable/kernels.h"
#include "mamba3/scan/paths.h"

namespace mamba3::fragments {
namespace {

// Heads drift apart, so several should prefetch each tile, but not all: L2 has enough requests. Not measured.
constexpr int kMostPrefetchers = 8;

// Angles that each head has for itself are read where they are.
Arranged arranged_for(const SweepJob& job, const Staging& staging) {
  Arranged arranged = staging.arranged;
  if (job.in.angles.stride[2] != 0) arranged.rates = nullptr;
  return arranged;
}

// The first round arranges for all heads.
cudaError_t launch_preparation(SweepJob& job, const Staging& staging, cudaStream_t stream) {
  if (job.first_head > 0) return cudaSuccess;
  if (staging.weights) MAMBA3_TRY(portable::launch_staging(job, staging, stream));
  return launch_arrange(job, arranged_for(job, staging), stream);
}

template <Pass kPass>
Kernel sweep_kernel_of(const Shape& shape) {
  return shape.dtype == DType::kBFloat16 ? sweep_kernel_of_rank<DType::kBFloat16, kPass>(padded_rank(shape))
                                         : sweep_kernel_of_rank<DType::kFloat16, kPass>(padded_rank(shape));
}

cudaError_t launch_sweep(Pass pass, const SweepJob& job, const Staging& staging, cudaStream_t stream) {
  const Shape& shape = job.shape;
  SweepParams p{job, Sizes::of(shape, job.records), job.heads * slices(shape)};
  p.prefetch_mask =
      std::bit_floor(std::min<unsigned>(kMostPrefetchers, std::min(job.heads, shape.heads / shape.groups))) - 1;
  p.arranged = arranged_for(job, staging);
  p.stages_y = bool(staging.y), p.from_snapshot = bool(staging.k);
  if (p.stages_y) p.out = staging.y, p.in.z = {};
  if (p.from_snapshot) p.boundary.initial.angle = staging.angle, p.boundary.initial.k = staging.k;
  const Kernel kernel = pass == Pass::kForward  ? sweep_kernel_of<Pass::kForward>(shape)
                        : pass == Pass::kReplay ? sweep_kernel_of<Pass::kReplay>(shape)
                                                : sweep_kernel_of<Pass::kAdjoint>(shape);
  const Grid grid{.threads = kThreads, .shared_bytes = kernel.shared_bytes};
  p.norm_sums = staging.norm_sums;
  if (pass == Pass::kReplay && p.norm_sums) {
    SweepParams first = p;
    first.finds_norms = true, first.records.with_states = false;
    MAMBA3_TRY(launch_stages(pass, kernel.function, grid, first, padded_columns(shape), stream));
  }
  MAMBA3_TRY(launch_stages(pass, kernel.function, grid, p, padded_columns(shape), stream));
  return p.stages_y ? portable::launch_gate(pass, job, staging, shape.headdim % 4 == 0, stream) : cudaSuccess;
}

cudaError_t launch_gradient(const BackwardContext& c, cudaStream_t stream) {
  const int rank = padded_rank(c.shape);
  const Kernel kernel = c.shape.dtype == DType::kBFloat16 ? gradient_kernel_of_rank<DType::kBFloat16>(rank)
                                                          : gradient_kernel_of_rank<DType::kFloat16>(rank);
  const Grid grid{c.schedule.tiles * c.chunks * c.schedule.layers, kThreads, kernel.shared_bytes};
  return launch(kernel.function, grid, GradientParams{c, Sizes::of(c.shape, c.buffers.records)}, stream);
}

}  // namespace

const Path kPath{kSpec, launch_preparation, launch_sweep, launch_gradient};

}  // namespace mamba3::fragments
