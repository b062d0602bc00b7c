// The order of the backward's launches. docs/kernels.md gives the reasons for it.
#include "mamba3/scan/backward.h"

#include <algorithm>

#include "mamba3/scan/scan.h"

namespace mamba3::scan {
namespace {

BackwardNeeds needs_of(const BackwardParams& p) {
  const Inputs& d = p.gradients;
  BackwardNeeds needs{.keys = d.q || d.k,
                      .biases = d.q_bias || d.k_bias,
                      .angles = bool(d.angles),
                      .mimo_v = bool(d.mimo_v),
                      .mimo_z = bool(d.mimo_z),
                      .out = d.mimo_o || d.norm_weight,
                      .skip = bool(d.D),
                      .angles_per_head = d.angles.stride[2] != 0,
                      .squashes_shared_angles = squashes_shared_angles(p.in, p.options),
                      .norm = bool(p.in.norm_weight),
                      .initial_state = bool(p.initial.ssm),
                      .final_state = p.dfinal.angle || p.dfinal.ssm || p.dfinal.k || p.dfinal.v,
                      .final_frame = p.dfinal.ssm || p.dfinal.k};
  needs.gradient_kernel = needs.keys || needs.biases || needs.angles || d.adt || d.dt || d.trap;
  return needs;
}

Checkpoints checkpoints_of(const Path& path, const BackwardParams& p, const Device& device) {
  return p.checkpoints ? Checkpoints(path.spec, p.shape, device, p.checkpoints) : Checkpoints{};
}

cudaError_t launch_sweeps(const Path& path, const BackwardContext& c, const Checkpoints& checkpoints,
                          cudaStream_t stream) {
  const int64_t H = c.shape.heads, R = c.shape.rank, P = c.shape.headdim, N = c.shape.d_state;
  const auto ssm_in = [&](float* buffer) { return View<4>{buffer, {H * P * N, P * N, N, 1}}; };
  SweepJob sweep{.shape = c.shape,
                 .in = c.in,
                 .options = c.options,
                 .boundary = {.initial = c.initial,
                              .final = {.ssm = ssm_in(c.buffers.final_ssm),
                                        .k = {c.buffers.final_k, {R * H * N, H * N, N, 1}},
                                        .v = {c.buffers.final_v, {H * P, P, 1}}}},
                 .out = c.gradients.z,
                 .dy = c.dy,
                 .records = c.buffers.records,
                 .sums = c.buffers.channel_sums,
                 .first_head = c.first_head,
                 .heads = c.heads,
                 .split = c.schedule.split,
                 .cuts = c.buffers.cuts,
                 .listing = c.buffers.replay_listing};
  if (checkpoints.bytes > 0) sweep.split = checkpoints.split, sweep.cuts = checkpoints.from_head(c.shape, c.first_head);
  const Staging& staging = c.buffers.staging;
  MAMBA3_TRY(launch_bundle_listing(Pass::kReplay, sweep, c.schedule.starts_early, stream));
  MAMBA3_TRY(path.launch_preparation(sweep, staging, stream));
  MAMBA3_TRY(path.launch_sweep(Pass::kReplay, sweep, staging, stream));
  if (!c.buffers.records.with_states && !c.gradients.v && !c.gradients.mimo_v && !c.initial.ssm) return cudaSuccess;
  sweep.boundary = {.initial = {.ssm = c.dfinal.ssm}, .final = {.ssm = ssm_in(c.buffers.initial_dssm)}};
  sweep.out = c.gradients.v, sweep.split = c.schedule.split, sweep.cuts = c.buffers.cuts;
  sweep.listing = c.buffers.adjoint_listing;
  MAMBA3_TRY(launch_bundle_listing(Pass::kAdjoint, sweep, c.schedule.starts_early, stream));
  return path.launch_sweep(Pass::kAdjoint, sweep, staging, stream);
}

}  // namespace

int64_t workspace_bytes(const Path& path, const BackwardParams& params, const Device& device) {
  Arena arena;
  const BackwardSchedule schedule =
      schedule_backward(path.spec, params.shape, device, checkpoints_of(path, params, device));
  take_backward_buffers(arena, path.spec, params.shape, device, schedule, needs_of(params));
  return arena.used();
}

cudaError_t launch_scan(const Path& path, const BackwardParams& params, const Device& device, void* workspace,
                        cudaStream_t stream) {
  const Shape& shape = params.shape;
  const BackwardNeeds needs = needs_of(params);
  const Checkpoints checkpoints = checkpoints_of(path, params, device);
  const BackwardSchedule schedule = schedule_backward(path.spec, shape, device, checkpoints);
  Arena arena(workspace);
  BackwardContext c{params, schedule, take_backward_buffers(arena, path.spec, shape, device, schedule, needs),
                    needs.angles_per_head};

  MAMBA3_TRY(launch_opening(c, stream));
  for (c.first_chunk = 0; c.first_chunk < schedule.chunks; c.first_chunk += schedule.round_chunks) {
    c.chunks = std::min(schedule.round_chunks, schedule.chunks - c.first_chunk);
    c.first_head = schedule.first_head(shape, c.first_chunk);
    c.heads = schedule.first_head(shape, c.first_chunk + c.chunks) - c.first_head;
    MAMBA3_TRY(launch_sweeps(path, c, checkpoints, stream));
    if (c.buffers.listed_tiles && c.first_chunk == 0) MAMBA3_TRY(launch_tile_listing(c, stream));
    if (needs.initial_state || needs.final_state) MAMBA3_TRY(launch_edges(c, stream));
    if (needs.gradient_kernel) MAMBA3_TRY(path.launch_gradient(c, stream));
  }
  return launch_closing(c, stream);
}

}  // namespace mamba3::scan
