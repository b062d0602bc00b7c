// The decode step. For each of up to 16 tokens, with Q, K rotated and V = v mimo_v:
//
//   h = decay h + (mix dt) V K' + (decay (1 - mix) dt) V_previous K_previous'
//   y = sum over ranks of rmsnorm(h Q + D V) silu(z mimo_z) mimo_o
//
// A block owns one head of one sequence, all four parts of its state included, so blocks share nothing. A warp holds a
// tile of h in registers from the first token to the last (tile.cuh). A thread also prepares one column of Q and K for
// all warps (columns.cuh), and two channels of V and y for its own (channels.cuh). Both products run on the tensor
// cores with the ranks as a padded axis, so the rank changes neither the code nor its cost.
//
// A head that outgrows the block's registers takes several passes over P. The phase and the keys are stored only by
// the last, because each pass starts from them. The norm needs all of P first, so there it costs a dry run of them.
//
// 128 registers and, at P 64, N 128 and R 4, 24 KB of shared memory: four blocks of 128 threads to an SM.
#include "common/launch.h"
#include "mamba3/step/channels.cuh"
#include "mamba3/step/columns.cuh"

namespace mamba3::step {
namespace {

// Where the state goes after a token.
__device__ __forceinline__ Slot destination_of(const Program& p, const Head& at, const Slot& source, unsigned token) {
  if (token + 1 < p.tokens && !p.stores_every_token) return {p, -1};
  return p.out_slots ? Slot(p, load_index(p.out_slots, at.batch, token)) : source;
}

template <class T, class Stored>
__device__ __forceinline__ void run_pass(const Program& p, const Head& head, const Slot& source, const Pass& pass) {
  const Geometry& geometry = p.geometry;
  Place at(geometry, head, pass.index);
  Tile<T, Stored> tile;
  tile.fetch(p, at, source);
  start_copies(p, head, source, 0);

  Channels<T> channels(p, at);
  Slot destination = source;
  float decay;
  const auto prepare = [&](unsigned token) {
    destination = pass.is_dry ? Slot(p, -1) : destination_of(p, at, source, token);
    ptx::wait_for_copies();
    __syncthreads();  // the inputs have landed, and the last token's operands are free
    const float dt = Landed<T>(p, kDt)[token], trap = Landed<T>(p, kTrap)[token];
    decay = exp(static_cast<Precise<T>>(Landed<T>(p, kAdt)[token]));
    channels.take(token, sigmoid(trap) * dt, sigmoid(-trap) * dt * decay);
    prepare_columns<T, Stored>(p, at, dt, pass.index + 1 == geometry.passes ? destination : Slot(p, -1));
  };
  prepare(0);
  tile.widen();

#pragma unroll 1
  for (unsigned token = 0;; prepare(token)) {
    __syncthreads();  // the operands are ready, and this token's inputs are free
    at = Place(geometry, head, pass.index);
    if (token + 1 < p.tokens) start_copies(p, at, source, token + 1);

#pragma unroll 1
    for (unsigned first = 0; first < p.rank; first += kGroupRanks) {
      float values[4];
      channels.spread(values, first + at.member);
      const unsigned rank = channels.nearest(first + at.member);
      tile.update(at, first ? 1.f : decay, values, keys_of<Stored>(operands(p, rank, at.panel), rank));
    }
    if (destination.exists) {
      tile.store(p, at, destination);
      channels.store_values(destination);
    }

    // Neighbouring quads take the same rank of the two groups, so that a thread receives the ranks that it owns.
    const unsigned rank = channels.nearest(at.quad / 2 + at.quad % 2 * kGroupRanks);
    float raw[4];
    tile.read_out(at, raw, operands(p, rank, at.panel).queries[rank % kGroupRanks]);
    channels.finish(raw, pass);
    token = ptx::opaque(token + 1);
    if (token == p.tokens) return;
  }
}

template <class T>
__device__ __forceinline__ void write_zeros(const Program& p, const Head& at) {
  const unsigned ranks = p.options.keep_ranks ? p.rank : 1;
#pragma unroll 1
  for (unsigned i = 0; i < p.tokens * ranks; ++i) {
#pragma unroll 1
    for (unsigned row = threadIdx.x; row < p.headdim; row += blockDim.x) {
      *p.y.at<T>(at.batch, i / ranks, i % ranks, at.head, row) = static_cast<T>(0.f);
    }
  }
}

template <class T, class Stored>
__global__ __launch_bounds__(32 * kMaxWarps, 2) void step_kernel(const __grid_constant__ Program p) {
  const Head head{blockIdx.x / p.heads, blockIdx.x % p.heads, blockIdx.x % p.heads / p.group_heads};
  ptx::wait_for_earlier_grids();
  ptx::let_next_grid_start();

  const Slot source(p, p.slots ? load_index(p.slots, head.batch) : head.batch);
  if (!source.exists) return write_zeros<T>(p, head);
  const unsigned passes = p.geometry.passes;
#pragma unroll 1
  for (Pass pass{0, Landed<T>(p, kNormWeight) && passes > 1};; __syncthreads()) {
    run_pass<T, Stored>(p, head, source, pass);
    if (++pass.index < passes) continue;
    if (!pass.is_dry) return;
    pass = {0, false};
  }
}

template <class T>
const void* kernel_for(Element stored) {
  return reinterpret_cast<const void*>(stored == Element::kFloat32    ? step_kernel<T, float>
                                       : stored == Element::kBFloat16 ? step_kernel<T, bf16>
                                                                      : step_kernel<T, f16>);
}

}  // namespace

cudaError_t launch_step(const StepParams& params, const Device& device, cudaStream_t stream) {
  const Shape& s = params.shape;
  const Element stored = params.pool.ssm.element;
  const void* kernel = s.dtype == DType::kBFloat16  ? kernel_for<bf16>(stored)
                       : s.dtype == DType::kFloat16 ? kernel_for<f16>(stored)
                                                    : kernel_for<float>(stored);
  const Program program(params);
  const Grid grid{.blocks = s.seqlen > 0 ? s.batch * s.heads : 0,
                  .threads = program.geometry.threads(),
                  .shared_bytes = shared_bytes(s),
                  .starts_early = device.major >= 9};
  return launch(kernel, grid, program, stream);
}

}  // namespace mamba3::step
