// Tells each portable kernel what it reads and how, picks its instance and launches it.
#include <algorithm>
#include <array>

#include "mamba3/portable/kernels.h"
#include "mamba3/scan/paths.h"

namespace mamba3::portable {
namespace {

// Whether every run of `width` elements starts and ends at a multiple of `bytes`.
bool is_aligned(const Rows& rows, int width, int bytes) {
  const int64_t elements = width | rows.stride[0] | rows.stride[1] | rows.stride[2] | rows.stride[3];
  return (reinterpret_cast<uintptr_t>(rows.data) | elements * bytes_of(rows.element)) % bytes == 0;
}

bool holds_fours(const Rows& rows, int width) { return is_aligned(rows, width, 4 * bytes_of(rows.element)); }

Source source_of(const Rows& rows, int width) { return {rows, is_aligned(rows, width, 16)}; }

Source keys_of(const Rows& rows, const Shape& shape, const Options& options) {
  return source_of(rows, options.interleaved ? shape.d_state : shape.d_state / 2);
}

// Staged rows hold only a round's heads. This view takes the call's own head numbers.
Rows from_head(Rows rows, int first_head) {
  if (rows) rows.data = static_cast<char*>(rows.data) - first_head * rows.stride[3] * bytes_of(rows.element);
  return rows;
}

Tiling tiling_of(const Shape& shape) {
  const int tokens = tile_tokens(shape);
  return {tokens, panels(shape), slices(shape), tokens <= kFewOwn * kWarps ? kFewOwn : kMostOwn,
          ceil_div<unsigned>(1 << 16, tokens)};
}

// The first round stages the weights of all heads.
cudaError_t launch_preparation(SweepJob& job, const Staging& staging, cudaStream_t stream) {
  return job.first_head == 0 ? launch_staging(job, staging, stream) : cudaSuccess;
}

cudaError_t launch_sweep(Pass pass, const SweepJob& job, const Staging& buffers, cudaStream_t stream) {
  const Shape& shape = job.shape;
  Staging staging = buffers;
  staging.y = from_head(staging.y, job.first_head), staging.dy = from_head(staging.dy, job.first_head);
  const Source q = keys_of(job.in.q, shape, job.options), k = keys_of(job.in.k, shape, job.options);
  const Source v = source_of(job.in.v, shape.headdim);

  SweepParams p{job, pass};
  if (pass == Pass::kAdjoint) {
    p.ending = Ending::kAdjoint, p.keys[kWriters] = q, p.keys[kReaders] = k;
    p.values = source_of(staging.dy, kChannels);
    if (job.sums.mimo_v) p.extra = v;
  } else {
    p.ending = staging.y ? Ending::kRaw : Ending::kGated, p.keys[kWriters] = k, p.keys[kReaders] = q;
    p.values = v;
    staging.y ? void(p.out = staging.y) : void(p.extra = source_of(job.in.z, shape.headdim));
  }
  p.out_is_aligned = holds_fours(p.out, shape.headdim);
  p.weights = staging.weights, p.tiling = tiling_of(shape);
  p.from_snapshot = bool(staging.k);
  if (p.from_snapshot) p.boundary.initial.angle = staging.angle, p.boundary.initial.k = staging.k;

  const void* kernel = with_type(shape.dtype, [&]<DType kDType>() { return sweep_kernel_for<kDType>(p); });
  const Grid grid{.threads = kThreads, .shared_bytes = shared_bytes(element_bytes(shape))};
  MAMBA3_TRY(launch_stages(pass, kernel, grid, p, kColumns, stream));
  if (p.ending != Ending::kRaw) return cudaSuccess;
  const auto is_aligned = [&](const Rows& rows) { return holds_fours(rows, shape.headdim); };
  return launch_gate(pass, job, staging,
                     std::ranges::all_of(std::array{job.in.v, job.in.z, job.dy, job.out}, is_aligned), stream);
}

cudaError_t launch_gradient(const BackwardContext& c, cudaStream_t stream) {
  const Shape& shape = c.shape;
  const GradientParams p{c,
                         {keys_of(c.in.q, shape, c.options), keys_of(c.in.k, shape, c.options)},
                         source_of(c.in.v, shape.headdim),
                         source_of(from_head(c.buffers.staging.dy, c.first_head), kChannels),
                         tiling_of(shape)};
  const void* kernel = with_type(shape.dtype, []<DType kDType>() { return gradient_kernel_for<kDType>(); });
  const Grid grid{c.schedule.tiles * c.chunks * c.schedule.layers, kThreads, shared_bytes(element_bytes(shape))};
  return launch(kernel, grid, p, stream);
}

}  // namespace

const Path kPath{kSpec, launch_preparation, launch_sweep, launch_gradient};

}  // namespace mamba3::portable
