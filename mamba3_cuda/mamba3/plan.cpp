#include "mamba3/plan.h"

#include <array>
#include <stdexcept>

#include "mamba3/fragments/spec.h"
#include "mamba3/hopper/spec.h"
#include "mamba3/portable/spec.h"
#include "mamba3/scan/path.h"
#include "mamba3/step/geometry.h"

namespace mamba3 {
namespace {

using scan::PathSpec;
using std::to_string;

// The fastest first. The last serves every call that another does. Neighbours of one name are one path to the caller.
constexpr std::array kSpecs{&hopper::kSpec, &fragments::kSpec, &portable::kSpec};
constexpr std::string_view kTorchPath = "torch";

constexpr int kMaxHeaddim = 256;
constexpr int kMaxDState = 256;
constexpr int kMaxRank = 8;
constexpr int64_t kMaxCount = 1 << 30;  // of tokens in a row and of sequences, which kernels count in 32 bits
constexpr int kTorchChunkSize = 64;

[[noreturn]] void refuse(const char* name, const std::string& expected, int64_t got) {
  throw std::invalid_argument(std::string(name) + " must be " + expected + ", got " + to_string(got));
}

Plan scan_plan(const PathSpec& path, Op op, const Shape& s, const Device& device, std::string reason) {
  scan::Split split;
  scan::Arena arena;
  scan::Checkpoints checkpoints{};
  if (op == Op::kForward) {
    const auto [first, second] = scan::take_forward_buffers(arena, path, s, device, {}).portions;
    split = first.split.cuts > second.split.cuts ? first.split : second.split;
  } else {
    checkpoints = {path, s, device};
    const scan::BackwardSchedule schedule = scan::schedule_backward(path, s, device, checkpoints);
    split = schedule.split;
    scan::take_backward_buffers(arena, path, s, device, schedule, {});
  }
  if (split.cuts > 0) reason += "; long sequences are split, because whole ones would leave SMs idle";
  if (s.dtype == DType::kFloat32) {
    reason +=
        "; float32 takes several times as long as bfloat16: give a layer scan_dtype=torch.bfloat16 or use autocast, or "
        "allow TF32 with torch.set_float32_matmul_precision('high')";
  }
  const int shared_bytes = path.sweep(s, device).shared_bytes;
  return {path.name,    scan::tile_tokens(s), split.cuts_per_row + 1, shared_bytes,
          arena.used(), std::move(reason),    checkpoints.bytes};
}

Plan torch_plan(Op op, std::string reason) {
  return {kTorchPath, op == Op::kStep ? 1 : kTorchChunkSize, 1, 0, 0, std::move(reason)};
}

// One kernel serves every card. It answers to each path's name, so that one set of options suits forward and step.
Plan step_plan(const Shape& s, const Device& device) {
  return {kSpecs.back()->name, 1, 1, step::Layout(s, device).bytes, 0, "the step kernel covers this card and dtype"};
}

// Why a path that serves the call was taken.
std::string reason_for(const PathSpec& path, Op op, const Shape& s, const Device& device) {
  const std::string name(path.name);
  std::string reason = "the " + name + " kernel covers this card, dtype and shape";
  for (const PathSpec* faster : kSpecs) {
    if (faster->name == path.name) break;
    const std::string faster_name(faster->name);
    const scan::Obstacle obstacle = faster->obstacle(op, s, device);
    if (!obstacle) return "the " + name + " path was asked for, though " + faster_name + " is faster";
    reason = "the faster " + faster_name + " path " + *obstacle;
  }
  return reason;
}

}  // namespace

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

std::vector<std::string_view> path_names() {
  std::vector names{kTorchPath};
  for (const PathSpec* path : kSpecs) {
    if (names.size() == 1 || names[1] != path->name) names.insert(names.begin() + 1, path->name);
  }
  return names;
}

Plan plan(Op op, const Shape& shape, const Device& device, std::optional<std::string_view> forced) {
  check_limits(shape);
  if (forced == kTorchPath) return torch_plan(op, "the torch path was asked for");
  if (op == Op::kStep && shape.seqlen > step::kMaxDraft) {
    refuse("seqlen", "at most " + to_string(step::kMaxDraft) + " for a step", shape.seqlen);
  }
  scan::Obstacle obstacle = "does not exist";
  for (const PathSpec* path : kSpecs) {
    if (forced && forced != path->name) continue;
    obstacle = path->obstacle(op, shape, device);
    if (obstacle) continue;
    if (op == Op::kStep) return step_plan(shape, device);
    return scan_plan(*path, op, shape, device, reason_for(*path, op, shape, device));
  }
  if (forced)
    throw std::invalid_argument("path='" + std::string(*forced) + "' cannot serve this call: it " + *obstacle);
  const std::string last_resort = op == Op::kStep ? "step kernel" : std::string(kSpecs.back()->name) + " path";
  return torch_plan(op, "the " + last_resort + " " + *obstacle);
}

}  // namespace mamba3
