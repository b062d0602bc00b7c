// Describes the inputs to TMA, picks each kernel's instance and launches it.
#include "mamba3/hopper/kernels.h"
#include "mamba3/hopper/tensor_map.h"
#include "mamba3/portable/kernels.h"
#include "mamba3/scan/paths.h"

namespace mamba3::hopper {
namespace {

template <class Visit>
auto with_type_and_size(const Shape& shape, Visit visit) {
  const auto with_size = [&]<DType kDType>() {
    return panels(shape) == 1 ? visit.template operator()<kDType, 64>() : visit.template operator()<kDType, 128>();
  };
  return shape.dtype == DType::kBFloat16 ? with_size.template operator()<DType::kBFloat16>()
                                         : with_size.template operator()<DType::kFloat16>();
}

template <Pass kPass>
const void* sweep_kernel_of(const Shape& shape) {
  return with_type_and_size(
      shape, [&]<DType kDType, int N>() { return sweep_kernel_of_rank<kDType, N, kPass>(padded_rank(shape)); });
}

cudaError_t describe_inputs(SweepParams& p) {
  const RowSizes keys{p.shape.rank, p.shape.groups, key_width(p.shape, p.options)};
  MAMBA3_TRY(describe_rows(p.q_map, p.in.q, p.shape, keys));
  MAMBA3_TRY(describe_rows(p.k_map, p.in.k, p.shape, keys));
  return describe_rows(p.v_map, p.in.v, p.shape, {1, p.shape.heads, p.shape.headdim});
}

cudaError_t launch_preparation(SweepJob& job, const Staging& staging, cudaStream_t stream) {
  if (staging.k) MAMBA3_TRY(portable::launch_staging(job, staging, stream));
  return staging.rates ? launch_squash(job, staging.rates, stream) : cudaSuccess;
}

cudaError_t launch_sweep(Pass pass, const SweepJob& job, const Staging& staging, cudaStream_t stream) {
  SweepParams p{job, bool(staging.k)};
  if (p.from_snapshot) p.boundary.initial.angle = staging.angle, p.boundary.initial.k = staging.k;
  const Shape& shape = p.shape;
  const RowSizes values{1, shape.heads, shape.headdim};
  const RowSizes y{p.options.keep_ranks ? shape.rank : 1, shape.heads, shape.headdim};
  MAMBA3_TRY(describe_inputs(p));
  MAMBA3_TRY(describe_rows(p.z_map, p.in.z, shape, values));
  MAMBA3_TRY(describe_rows(p.dy_map, p.dy, shape, y));
  MAMBA3_TRY(describe_rows(p.out_map, p.out, shape, pass == Pass::kForward ? y : values));

  const void* kernel = pass == Pass::kForward  ? sweep_kernel_of<Pass::kForward>(shape)
                       : pass == Pass::kReplay ? sweep_kernel_of<Pass::kReplay>(shape)
                                               : sweep_kernel_of<Pass::kAdjoint>(shape);
  const Grid grid{
      .threads = kSweepThreads, .shared_bytes = kSharedBytes, .cluster = slices(shape), .starts_early = true};
  return launch_stages(pass, kernel, grid, p, key_width(shape, p.options), stream);
}

cudaError_t launch_gradient(const BackwardContext& context, cudaStream_t stream) {
  const Shape& shape = context.shape;
  GradientParams p{context, uint32_t(state_bytes(shape))};
  MAMBA3_TRY(describe_rows(p.v_map, p.in.v, shape, {1, shape.heads, shape.headdim}));
  const void* kernel = shape.dtype == DType::kBFloat16 ? gradient_kernel_of_rank<DType::kBFloat16>(shape.rank)
                                                       : gradient_kernel_of_rank<DType::kFloat16>(shape.rank);
  const Grid grid{.blocks = p.schedule.tile_runs * p.chunks * p.schedule.layers,
                  .threads = kGradientThreads,
                  .shared_bytes = kSharedBytes,
                  .starts_early = true};
  return launch(kernel, grid, p, stream);
}

}  // namespace

const Path kPath{kSpec, launch_preparation, launch_sweep, launch_gradient};

}  // namespace mamba3::hopper
