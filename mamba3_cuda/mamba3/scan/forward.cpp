// The order of the forward's launches.
#include "mamba3/scan/scan.h"

namespace mamba3::scan {
namespace {

ForwardNeeds needs_of(const ForwardParams& p) {
  const Boundary& boundary = p.boundary;
  return {.norm = bool(p.in.norm_weight),
          .in_place = boundary.final.k && boundary.final.k.data == boundary.initial.k.data,
          .squashes_shared_angles = squashes_shared_angles(p.in, p.options),
          .batch_invariant = p.options.batch_invariant};
}

}  // namespace

int64_t workspace_bytes(const Path& path, const ForwardParams& params, const Device& device) {
  Arena arena;
  take_forward_buffers(arena, path.spec, params.shape, device, needs_of(params));
  return arena.used();
}

cudaError_t launch_scan(const Path& path, const ForwardParams& params, const Device& device, void* workspace,
                        cudaStream_t stream) {
  Arena arena(workspace);
  const ForwardBuffers buffers = take_forward_buffers(arena, path.spec, params.shape, device, needs_of(params));
  SweepJob job{.shape = params.shape,
               .in = params.in,
               .options = params.options,
               .boundary = params.boundary,
               .out = params.y,
               .heads = params.shape.heads,
               .split = buffers.portions[0].split,
               .listing = buffers.listing};
  if (params.checkpoints) job.checkpoints = {path.spec, params.shape, device, params.checkpoints};
  MAMBA3_TRY(launch_bundle_listing(Pass::kForward, job, path.spec.sweep(job.shape, device).starts_early, stream));
  MAMBA3_TRY(path.launch_preparation(job, buffers.staging, stream));
  for (const Portion& portion : buffers.portions) {
    if (portion.heads == 0) break;
    job.first_head = portion.first_head, job.heads = portion.heads, job.split = portion.split, job.cuts = portion.cuts;
    MAMBA3_TRY(path.launch_sweep(Pass::kForward, job, buffers.staging, stream));
  }
  return cudaSuccess;
}

}  // namespace mamba3::scan
