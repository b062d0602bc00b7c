#include "mamba3/plan.h"

#include <stdexcept>

#include "mamba3/scan/schedule.h"
#include "mamba3/step/geometry.h"

namespace mamba3 {
namespace {

using std::to_string;

constexpr int kMaxHeaddim = 256;
constexpr int kMaxDState = 256;
constexpr int kMaxRank = 8;
constexpr int64_t kMaxCount = 1 << 30;  // of tokens in a row and of sequences, which kernels count in 32 bits
constexpr int kTorchChunkSize = 64;

[[noreturn]] void refuse(const char* name, const std::string& expected, int64_t got) {
  throw std::invalid_argument(std::string(name) + " must be " + expected + ", got " + to_string(got));
}

void check_limits(const Shape& s) {
  if (s.batch < 0) refuse("batch", "at least 0", s.batch);
  if (s.seqlen < 0) refuse("seqlen", "at least 0", s.seqlen);
  if (s.sequences < 0) refuse("sequences", "at least 0", s.sequences);
  if (s.seqlen > kMaxCount) refuse("seqlen", "at most " + to_string(kMaxCount), s.seqlen);
  if (s.sequences > kMaxCount) refuse(s.packed ? "sequences" : "batch", "at most " + to_string(kMaxCount), s.sequences);
  if (s.packed && s.batch != 1) refuse("batch", "1 for packed sequences", s.batch);
  if (s.groups < 1) refuse("ngroups", "at least 1", s.groups);
  if (s.heads < 1 || s.heads % s.groups != 0) {
    refuse("nheads", "a positive multiple of ngroups = " + to_string(s.groups), s.heads);
  }
  if (s.headdim < 1 || s.headdim > kMaxHeaddim) refuse("headdim", "from 1 to " + to_string(kMaxHeaddim), s.headdim);
  if (s.d_state < 2 || s.d_state > kMaxDState || s.d_state % 2 != 0) {
    refuse("d_state", "even and from 2 to " + to_string(kMaxDState), s.d_state);
  }
  if (s.angles < 0 || s.angles > s.d_state / 2) {
    refuse("num_angles", "from 0 to d_state / 2 = " + to_string(s.d_state / 2), s.angles);
  }
  if (s.rank < 1 || s.rank > kMaxRank) refuse("mimo_rank", "from 1 to " + to_string(kMaxRank), s.rank);
}

std::string card_name(const Device& device) { return to_string(device.major) + "." + to_string(device.minor); }

// Why the portable kernels cannot serve this call, if they cannot.
std::optional<std::string> portable_obstacle(const Shape& s, const Device& device) {
  if (device.major == 0) return "needs a CUDA device and a build with CUDA kernels";
  if (device.major < 8) return "needs compute capability 8.0 or later, not " + card_name(device);
  if (s.dtype == DType::kFloat64) return "needs bfloat16, float16 or float32 inputs";
  return std::nullopt;
}

// All that keeps the hopper kernels from serving this call, if anything does. A step needs only their card.
std::optional<std::string> hopper_obstacle(Op op, const Shape& s, const Device& device) {
  if (device.major == 0) return portable_obstacle(s, device);
  std::string needs;
  const auto require = [&](bool holds, const std::string& what) {
    if (!holds) needs += (needs.empty() ? "needs " : "; and ") + what;
  };
  require(device.major == 9 && device.minor == 0, "compute capability 9.0, not " + card_name(device));
  if (op == Op::kStep) return needs.empty() ? portable_obstacle(s, device) : needs;
  require(s.dtype == DType::kBFloat16 || s.dtype == DType::kFloat16, "bfloat16 or float16 inputs");
  require(s.d_state == 64 || s.d_state == 128, "d_state 64 or 128, not " + to_string(s.d_state));
  require(s.headdim == 64 || s.headdim == 128, "headdim 64 or 128, not " + to_string(s.headdim));
  require(scan::kRows % s.rank == 0, "mimo_rank 1, 2, 4 or 8, not " + to_string(s.rank));
  return needs.empty() ? std::nullopt : std::optional(needs);
}

Plan scan_plan(Path path, Op op, const Shape& s, const Device& device, std::string reason) {
  scan::Split split;
  scan::Arena arena;
  if (op == Op::kForward) {
    const auto [first, second] = scan::take_forward_buffers(arena, path, s, device, {}).portions;
    split = first.split.cuts > second.split.cuts ? first.split : second.split;
  } else {
    const scan::BackwardSchedule schedule = scan::schedule_backward(path, s, device);
    split = schedule.split;
    scan::take_backward_buffers(arena, s, schedule, {});
  }
  if (split.cuts > 0) reason += "; long sequences are split, because whole ones would leave SMs idle";
  const int shared_bytes =
      path == Path::kHopper ? hopper::kSharedBytes : portable::shared_bytes(scan::element_bytes(s));
  return {path, scan::tile_tokens(s), split.cuts_per_row + 1, shared_bytes, arena.used(), std::move(reason)};
}

Plan torch_plan(Op op, std::string reason) {
  return {Path::kTorch, op == Op::kStep ? 1 : kTorchChunkSize, 1, 0, 0, std::move(reason)};
}

}  // namespace

Plan plan(Op op, const Shape& shape, const Device& device, std::optional<Path> forced) {
  check_limits(shape);
  if (forced == Path::kTorch) return torch_plan(op, "the torch path was asked for");
  if (op == Op::kStep && shape.seqlen > step::kMaxDraft) {
    refuse("seqlen", "at most " + to_string(step::kMaxDraft) + " for a step", shape.seqlen);
  }
  const auto not_hopper = hopper_obstacle(op, shape, device), not_portable = portable_obstacle(shape, device);
  if (const auto& obstacle = forced == Path::kHopper ? not_hopper : not_portable) {
    if (!forced) return torch_plan(op, (op == Op::kStep ? "the step kernel " : "the portable path ") + *obstacle);
    const std::string name = forced == Path::kHopper ? "hopper" : "portable";
    throw std::invalid_argument("path='" + name + "' cannot serve this call: it " + *obstacle);
  }
  // One kernel serves every card. It answers to `hopper` too, so that one set of options suits forward and step.
  if (op == Op::kStep) {
    return {Path::kPortable, 1, 1, step::Layout(shape, device).bytes, 0, "the step kernel covers this card and dtype"};
  }
  if (not_hopper) return scan_plan(Path::kPortable, op, shape, device, "the faster hopper path " + *not_hopper);
  if (forced == Path::kPortable) {
    return scan_plan(Path::kPortable, op, shape, device, "the portable path was asked for, though hopper is faster");
  }
  return scan_plan(Path::kHopper, op, shape, device, "the hopper kernel covers this card, dtype and shape");
}

}  // namespace mamba3
