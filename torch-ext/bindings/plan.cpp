// The planner as an op: names and integers in, the plan's fields out.
#include "mamba3/plan.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "torch_binding.h"

namespace mamba3::bindings {
namespace {

// Each in the order of its enum.
constexpr std::array kOpNames{"forward", "backward", "step"};
constexpr std::array kDTypeNames{"torch.bfloat16", "torch.float16", "torch.float32", "torch.float64"};

template <class Names>
size_t position_in(const Names& names, const char* argument, const std::string& value) {
  const auto found = std::find(names.begin(), names.end(), value);
  if (found != names.end()) return found - names.begin();
  std::string choices;
  for (const auto& name : names) choices += (choices.empty() ? "" : ", ") + std::string(name);
  throw std::invalid_argument(std::string(argument) + " must be one of " + choices + ", got '" + value + "'");
}

int narrow(const char* argument, int64_t value) {
  if (std::in_range<int>(value)) return static_cast<int>(value);
  throw std::invalid_argument(std::string(argument) + " must fit in 32 bits, got " + std::to_string(value));
}

Plan plan_of(std::string op, int64_t batch, int64_t seqlen, std::optional<int64_t> sequences, int64_t nheads,
             int64_t ngroups, int64_t headdim, int64_t d_state, int64_t num_angles, int64_t mimo_rank,
             std::string dtype, int64_t major, int64_t minor, int64_t sm_count, std::optional<std::string> path) {
  const Shape shape{
      .batch = batch,
      .seqlen = seqlen,
      .sequences = sequences.value_or(batch),
      .packed = sequences.has_value(),
      .heads = narrow("nheads", nheads),
      .groups = narrow("ngroups", ngroups),
      .headdim = narrow("headdim", headdim),
      .d_state = narrow("d_state", d_state),
      .angles = narrow("num_angles", num_angles),
      .rank = narrow("mimo_rank", mimo_rank),
      .dtype = static_cast<DType>(position_in(kDTypeNames, "dtype", dtype)),
  };
  const Device device{narrow("capability", major), narrow("capability", minor), narrow("sm_count", sm_count)};
  if (path) position_in(path_names(), "path", *path);  // throws if there is no such path

  return mamba3::plan(static_cast<Op>(position_in(kOpNames, "op", op)), shape, device, path);
}

}  // namespace

PlanFields plan(std::string op, int64_t batch, int64_t seqlen, std::optional<int64_t> sequences, int64_t nheads,
                int64_t ngroups, int64_t headdim, int64_t d_state, int64_t num_angles, int64_t mimo_rank,
                std::string dtype, int64_t major, int64_t minor, int64_t sm_count, std::optional<std::string> path) {
  const Plan chosen = plan_of(op, batch, seqlen, sequences, nheads, ngroups, headdim, d_state, num_angles, mimo_rank,
                              dtype, major, minor, sm_count, path);
  return {std::string(chosen.path), chosen.chunk_size,      chosen.segments,
          chosen.shared_bytes,      chosen.workspace_bytes, chosen.reason};
}

int64_t plan_checkpoints(int64_t batch, int64_t seqlen, std::optional<int64_t> sequences, int64_t nheads,
                         int64_t headdim, int64_t d_state, int64_t mimo_rank, std::string dtype, int64_t major,
                         int64_t minor, int64_t sm_count, std::string path) {
  return plan_of("backward", batch, seqlen, sequences, nheads, 1, headdim, d_state, 0, mimo_rank, dtype, major, minor,
                 sm_count, path)
      .checkpoint_bytes;
}

bool has_cuda_kernels() {
#if defined(CUDA_KERNEL)
  return true;
#else
  return false;
#endif
}

}  // namespace mamba3::bindings
