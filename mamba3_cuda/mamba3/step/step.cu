// The decode step. For each of up to 16 tokens, with Q, K rotated and V = v mimo_v:
//
//   h = decay h + (mix dt) V K' + (decay (1 - mix) dt) V_previous K_previous'
//   y = sum over ranks of rmsnorm(h Q + D V) silu(z mimo_z) mimo_o
//
// A block owns one head of one sequence, all four parts of its state included, so blocks share nothing. A warp holds a
// tile of h in registers from the first token to the last (tile.cuh). The other inputs land in shared memory
// (shared.cuh). From them a thread prepares one column of Q and K for all warps (columns.cuh), and two channels of V
// and y for its own (channels.cuh). Both products run on the tensor cores with the ranks as a padded axis, so one
// instance can serve every shape.
//
// A draft goes in rounds of up to four tokens, which share their copies and barriers (round.cuh). For the layer, the
// landed inputs first get their norms and activations (activations.cuh).
//
// A head that outgrows the block's registers takes several passes over P (pass.cuh). The phase and the keys are
// stored only by the last, because each pass starts from them. The norm needs all of P first, so there it costs a dry
// run of them.
//
// At P 64, N 128 and R 4, a block has 128 threads, and 22 KB of shared memory for one token or 49 KB for a draft. Each
// of the two has an instance of its own at that P and N, in which the sizes are constants.
//
// Warps have no roles, so the whole block arrives and waits at each barrier. A comment names it where it stands.
//
//   barrier      when                               what is guarded
//   landed       each round, after wait_for_copies  the inputs are there, and the last round's operands are free
//   activated    each round of the layer            q, k, dt and adt have had their activations
//   prepared     each round                         the operands are there, and the inputs are free for the next round
//   sums free    between tokens that use Sums       the last token's have been read
//   panel sums   each token, with two panels        Sums::second_panel is written
//   squares      each token, under the norm         Sums::warp_squares is written
//   pass over    between passes                     all of shared memory is free, but for Sums::head_squares
#include "common/launch.h"
#include "mamba3/step/pass.cuh"
#include "mamba3/step/sequence.cuh"

namespace mamba3::step {
namespace {

struct Arguments {
  Program program;
  Copies copies;
};

// Blocks of 128 threads. Four float32 states keep the memory busy, and five would spill. With these, a step at batch
// 128 moves its state at 86 to 95% of the speed of a copy on an H100.
template <class Stored, Instance kInstance>
constexpr int kBlocksPerSm = sizeof(Stored) == 2 && kInstance == Instance::kUsualToken ? 5 : 4;

template <class Stored, Instance kInstance>
constexpr int kRegisters = registers_for(kBlocksPerSm<Stored, kInstance>);

template <class T, class Stored, Instance kInstance>
__global__ __maxnreg__((kRegisters<Stored, kInstance>)) void step_kernel(const __grid_constant__ Arguments arguments) {
  static_assert(sizeof(Tile<T, Stored>) / 4 < kRegisters<Stored, kInstance>, "the state stays in registers");
  static_assert(32 * kMaxWarps * kRegisters<Stored, kInstance> <= ptx::kRegistersPerSm, "the largest block fits an SM");
  const Copies& copies = arguments.copies;
  Program p = arguments.program;
  p.assume<kInstance>();
  const Head head{blockIdx.x / p.heads, blockIdx.x % p.heads, blockIdx.x % p.heads / p.group_heads};
  // Never true. It keeps the divisions ahead of the wait, where they cost nothing.
  if (head.group >= p.heads) return;
  prefetch_own_head<Stored>(p, head);
  ptx::follow_earlier_grids();
  if (p.is_packed && !find_packed_sequence<T>(p, head)) return;

#pragma unroll 1
  for (Pass pass = Pass::first(p);;) {
    if (!run_pass<T, Stored>(p, copies, head, pass)) return fill_output<T>(p, head, 0.f);
    if (!pass.advance(p)) return;
    __syncthreads();  // pass over
  }
}

template <class T, Instance kInstance>
const void* kernel_for(Element stored) {
  return reinterpret_cast<const void*>(stored == Element::kFloat32    ? step_kernel<T, float, kInstance>
                                       : stored == Element::kBFloat16 ? step_kernel<T, bf16, kInstance>
                                                                      : step_kernel<T, f16, kInstance>);
}

template <class T>
const void* kernel_for(Instance instance, Element stored) {
  if constexpr (sizeof(T) == 2) {
    if (instance == Instance::kUsualToken) return kernel_for<T, Instance::kUsualToken>(stored);
    if (instance == Instance::kUsualDraft) return kernel_for<T, Instance::kUsualDraft>(stored);
  }
  return kernel_for<T, Instance::kAnySizes>(stored);
}

const void* kernel_for(DType dtype, const Program& program) {
  const Element stored = program.pool.ssm.element;
  if (dtype == DType::kFloat32) return kernel_for<float>(program.instance(), stored);
  if (dtype == DType::kFloat16) return kernel_for<f16>(program.instance(), stored);
  return kernel_for<bf16>(program.instance(), stored);
}

}  // namespace

cudaError_t launch_step(const StepParams& params, const Device& device, cudaStream_t stream) {
  const Shape& s = params.shape;
  const Program program(params, device);
  const Grid grid{.blocks = s.seqlen > 0 ? s.batch * s.heads : 0,
                  .threads = program.geometry.threads(),
                  .shared_bytes = Layout(s, device).bytes,
                  .starts_early = device.major >= 9};
  return launch(kernel_for(s.dtype, program), grid, Arguments{program, Copies(params, program)}, stream);
}

}  // namespace mamba3::step
