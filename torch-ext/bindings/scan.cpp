// The ops over whole sequences: allocate, fill in the parameters, launch.
#if defined(CUDA_KERNEL)
#include "bindings/scan.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bindings/card.h"
#include "bindings/padding.h"
#include "mamba3/fragments/spec.h"
#include "mamba3/hopper/spec.h"
#include "mamba3/portable/spec.h"
#include "mamba3/scan/scan.h"

namespace mamba3::bindings {
namespace {

constexpr int kRowAlignment = 8;  // elements in the 16 bytes that TMA needs
constexpr int kStateAlignment = 2;
constexpr int kCheckpointAlignment = 16;  // bytes. A hook that offloads saved tensors may hand them back anywhere

// The fastest kernels of that name that serve the call.
const scan::Path& find_path(const std::string& name, Op op, const CallTensors& call, const Device& device) {
  const Shape shape = call.shape();
  check_limits(shape);
  for (const scan::Path* path : {&hopper::kPath, &fragments::kPath, &portable::kPath}) {
    if (path->spec.name == name && !path->spec.obstacle(op, shape, device)) return *path;
  }
  mamba3::plan(op, shape, device, name);  // throws with the reason
  throw std::invalid_argument("mamba3: no kernels go by the name '" + name + "'");
}

// A width that no copy could align is read element by element.
int alignment_for(const Tensor& rows) { return rows.sizes().back() % kRowAlignment == 0 ? kRowAlignment : 1; }

Tensor with_readable_rows(const Tensor& rows) { return with_aligned_rows(rows, alignment_for(rows)); }

// Within a tile, strides count bytes in 32 bits.
bool has_huge_stride(const Tensor& x) {
  return std::ranges::any_of(x.strides().slice(1), [](int64_t stride) { return stride >= 1 << 30; });
}

// Whether q or k is expanded from one group.
bool repeats_one_group(const Tensor& keys) { return keys.size(keys.dim() - 2) > 1 && keys.stride(keys.dim() - 2) == 0; }

// Expanded keys stay so, even if their one group has to be copied.
template <class Copy>
Tensor with_each_group(const Tensor& keys, Copy copy) {
  if (!repeats_one_group(keys)) return copy(keys);
  const int64_t groups = keys.dim() - 2;
  std::vector<int64_t> one_group = keys.sizes().vec();
  one_group[groups] = 1;
  const Tensor group = copy(window(keys, 0, one_group, keys.strides().vec()));
  std::vector<int64_t> strides = group.strides().vec();
  strides[groups] = 0;
  return window(group, 0, keys.sizes().vec(), strides);
}

// Groups at one address are one to the kernels, unless each is owed a gradient of its own.
Shape shape_to_scan(const CallTensors& call, bool wants_key_gradients) {
  Shape shape = call.shape();
  if (shape.groups > 1 && !wants_key_gradients && repeats_one_group(*call.q) && repeats_one_group(*call.k))
    shape.groups = 1;
  return shape;
}

// Copies the few views that the kernels cannot read in place.
void make_readable(CallTensors& call) {
  call.q = with_each_group(*call.q, with_readable_rows), call.k = with_each_group(*call.k, with_readable_rows);
  for (OptionalTensor* rows : {&call.v, &call.z}) {
    if (*rows) *rows = with_readable_rows(**rows);
  }
  for (OptionalTensor* x : {&call.q, &call.k, &call.v, &call.z, &call.adt, &call.dt, &call.trap, &call.angles}) {
    if (*x && has_huge_stride(**x)) *x = compact_copy(**x);
  }
  if (call.state.ssm) call.state.ssm = with_aligned_rows(*call.state.ssm, kStateAlignment);
}

bool needs_padding(const scan::PathSpec& path, const Tensor& rows, int parts = 1) {
  return path.moves_whole_vectors && rows.sizes().back() / parts % kRowAlignment != 0;
}

// As PathSpec::moves_whole_vectors has it.
void pad_rows(CallTensors& call, const scan::PathSpec& path, const Options& options, const OnCard& card) {
  const int key_parts = options.interleaved ? 1 : 2;
  if (needs_padding(path, *call.q, key_parts)) {
    const auto pad = [&](const Tensor& keys) { return padded_copy(keys, card, key_parts); };
    call.q = with_each_group(*call.q, pad), call.k = with_each_group(*call.k, pad);
  }
  for (OptionalTensor* rows : {&call.v, &call.z}) {
    if (*rows && needs_padding(path, **rows)) *rows = padded_copy(**rows, card);
  }
}

StateTensors allocate_state(const CallTensors& call) {
  const Shape s = call.shape();
  return {empty(*call.v, {s.sequences, s.heads, s.angles}, ScalarType::Float),
          empty(*call.v, {s.sequences, s.heads, s.headdim, s.d_state}, ScalarType::Float),
          empty(*call.v, {s.sequences, s.rank, s.heads, s.d_state}), empty(*call.v, {s.sequences, s.heads, s.headdim})};
}

template <class Params>
void run_scan(const char* name, const scan::Path& path, const Params& params, const Tensor& like, const OnCard& card) {
  // Never null, which would mark an empty buffer in it as one that is not needed.
  const int64_t bytes = std::max<int64_t>(1, scan::workspace_bytes(path, params, card.device));
  const Tensor workspace = empty(like, {bytes}, ScalarType::Byte);
  check_launch(name, scan::launch_scan(path, params, card.device, workspace.data_ptr(), card.stream));
}

// Under the norm some gradients are small differences of large sums, and bfloat16 operands would miss their bound.
void widen_for_norm(CallTensors& call, Tensor& dy, Options& options) {
  if (dy.scalar_type() != ScalarType::BFloat16) return;
  for (OptionalTensor* rows : {&call.q, &call.k, &call.v, &call.z}) {
    if (*rows) *rows = compact_copy(**rows, ScalarType::Float);
  }
  dy = compact_copy(dy, ScalarType::Float);
  options.tf32 = true;
}

// Without angles the pairing means nothing, and the hopper gradient kernel is compiled for only one.
Options settled(Options options, const Shape& shape) {
  options.interleaved |= shape.angles == 0;
  return options;
}

// Under the norm a backward may take other kernels or wider operands than its forward, and then makes its own states.
int64_t checkpoint_bytes_of(const scan::PathSpec& path, const CallTensors& call, const Device& device) {
  const Shape shape = call.shape();
  const scan::BackwardSpec backward = path.backward(shape, device);
  if (call.norm_weight && backward.widens_under_norm) return 0;
  return scan::Checkpoints(path, shape, device).bytes;
}

// Null unless there are checkpoints, and room for them. So a forward and its backward agree on that.
void* checkpoints_in(const OptionalTensor& room, const scan::PathSpec& path, const CallTensors& call,
                     const Device& device) {
  if (!room) return nullptr;
  STD_TORCH_CHECK(room->scalar_type() == ScalarType::Byte && room->dim() == 1 && room->is_cuda(),
                  "mamba3: `checkpoints` is not what a forward has kept");
  const int64_t bytes = checkpoint_bytes_of(path, call, device);
  return bytes > 0 && bytes <= room->numel() ? room->data_ptr() : nullptr;
}

Tensor run_forward(CallTensors& call, const scan::Path& path, Options options, const Boundary& boundary,
                   const OnCard& card, const OptionalTensor& out, const OptionalTensor& checkpoints = {}) {
  const Shape s = shape_to_scan(call, false);
  const Tensor y = out                  ? *out
                   : options.keep_ranks ? empty(*call.v, {s.batch, s.seqlen, s.rank, s.heads, s.headdim})
                                        : empty(*call.v, {s.batch, s.seqlen, s.heads, s.headdim});
  options = settled(options, s);
  pad_rows(call, path.spec, options, card);
  const bool takes_detour = needs_padding(path.spec, y);
  const Tensor written = takes_detour ? padded_like(y) : y;
  const ForwardParams params{s,        call.inputs(),    options,
                             boundary, rows_of(written), checkpoints_in(checkpoints, path.spec, call, card.device)};
  run_scan("forward", path, params, y, card);
  if (takes_detour) copy_from_padded(y, written, card);
  return y;
}

}  // namespace

std::vector<Tensor> run_scan_forward(CallTensors call, const std::string& path_name, const Options& options,
                                     bool return_state, int64_t checkpoint_bytes) {
  const OnCard card(*call.v);
  make_readable(call);
  const StateTensors final = return_state ? allocate_state(call) : StateTensors{};
  const scan::Path& path = find_path(path_name, Op::kForward, call, card.device);
  if (checkpoint_bytes < 0) checkpoint_bytes = checkpoint_bytes_of(path.spec, call, card.device);
  OptionalTensor checkpoints;
  if (checkpoint_bytes > 0) checkpoints = empty(*call.v, {checkpoint_bytes}, ScalarType::Byte);
  const Boundary boundary{.initial = call.state.views(), .final = final.views()};
  std::vector outputs{run_forward(call, path, options, boundary, card, {}, checkpoints)};
  if (return_state) outputs.insert(outputs.end(), {*final.angle, *final.ssm, *final.k, *final.v});
  if (checkpoints) outputs.push_back(*checkpoints);
  return outputs;
}

Tensor run_scan_prefill(CallTensors call, const std::string& path, const Options& options, PrefillTargets targets) {
  const OnCard card(*call.v);
  Tensor ssm = *call.state.ssm;
  make_readable(call);
  const StateViews pool = call.state.views();
  const Boundary boundary{.initial = pool,
                          .final = pool,
                          .slots = view_of<1>(targets.slots),
                          .has_state = view_of<1>(targets.has_state),
                          .rows = ssm.size(0),
                          .out_slots = view_of<1>(targets.out_slots)};
  OptionalTensor& out = targets.y;
  const bool writes_out = out && has_aligned_rows(*out, alignment_for(*out)) && !has_huge_stride(*out);
  const Tensor y = run_forward(call, find_path(path, Op::kForward, call, card.device), options, boundary, card,
                               writes_out ? out : std::nullopt);
  if (call.state.ssm->data_ptr() != ssm.data_ptr()) torch::stable::copy_(ssm, *call.state.ssm);
  if (out && !writes_out) torch::stable::copy_(*out, y);
  return out ? empty(y, {0}) : y;
}

void run_scan_backward(CallTensors call, const std::string& path_name, Options options, Tensor dy, StateTensors dfinal,
                       CallTensors gradients, OptionalTensor checkpoints) {
  const OnCard card(*call.v);
  make_readable(call);
  dy = with_readable_rows(dy);
  if (dfinal.ssm) dfinal.ssm = with_aligned_rows(*dfinal.ssm, kStateAlignment);
  if (checkpoints) checkpoints = with_aligned_rows(*checkpoints, kCheckpointAlignment);
  if (dfinal.k) dfinal.k = compact_copy(*dfinal.k, ScalarType::Float);

  const auto fastest = [&]() -> const scan::Path& { return find_path(path_name, Op::kBackward, call, card.device); };
  if (call.norm_weight && fastest().spec.backward(call.shape(), card.device).widens_under_norm) {
    widen_for_norm(call, dy, options);
  }
  const scan::Path& path = fastest();
  options = settled(options, call.shape());
  pad_rows(call, path.spec, options, card);
  const bool pads_values = needs_padding(path.spec, dy);
  if (pads_values) dy = padded_copy(dy, card);

  std::vector<std::pair<Tensor, Tensor>> detours;  // a destination, and the tensor written in its place
  for (OptionalTensor* rows : {&gradients.v, &gradients.z}) {
    if (!*rows || (!pads_values && ((*rows)->is_contiguous() || has_aligned_rows(**rows, kRowAlignment)))) continue;
    detours.emplace_back(**rows, pads_values ? padded_like(**rows) : compact_like(**rows));
    *rows = detours.back().second;
  }
  const BackwardParams params{.shape = shape_to_scan(call, gradients.q || gradients.k),
                              .in = call.inputs(),
                              .options = options,
                              .initial = call.state.views(),
                              .dy = rows_of(dy),
                              .dfinal = dfinal.views(),
                              .gradients = gradients.inputs(),
                              .dinitial = gradients.state.views(),
                              .checkpoints = checkpoints_in(checkpoints, path.spec, call, card.device)};
  run_scan("backward", path, params, dy, card);
  for (auto& [destination, written] : detours) {
    pads_values ? copy_from_padded(destination, written, card) : void(torch::stable::copy_(destination, written));
  }
}

std::vector<Tensor> scan_forward(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens,
                                 std::string path, bool tf32, bool interleaved, bool squash_angles, double norm_eps,
                                 bool keep_ranks, bool return_state, bool batch_invariant, int64_t checkpoint_bytes) {
  const Options options{interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps), tf32, batch_invariant};
  return run_scan_forward({std::move(tensors), present, cu_seqlens}, path, options, return_state, checkpoint_bytes);
}

Tensor scan_prefill(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens, std::string path,
                    bool tf32, bool interleaved, bool squash_angles, double norm_eps, bool keep_ranks, Tensor angle,
                    Tensor ssm, Tensor k, Tensor v, OptionalTensor slots, OptionalTensor has_state,
                    OptionalTensor out_slots, OptionalTensor y, bool batch_invariant) {
  CallTensors call(std::move(tensors), present, cu_seqlens);
  call.state = {angle, ssm, k, v};
  const Options options{interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps), tf32, batch_invariant};
  return run_scan_prefill(std::move(call), path, options, {slots, has_state, out_slots, y});
}

std::vector<Tensor> scan_backward(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens,
                                  std::string path, bool tf32, bool interleaved, bool squash_angles, double norm_eps,
                                  bool keep_ranks, int64_t wanted, Tensor dy, OptionalTensor dangle,
                                  OptionalTensor dssm, OptionalTensor dk, OptionalTensor dv,
                                  OptionalTensor checkpoints) {
  CallTensors call(std::move(tensors), present, cu_seqlens), gradients = call;
  const std::vector<Tensor> results = allocate_gradients(gradients.fields(), wanted);
  const Options options{interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps), tf32};
  run_scan_backward(std::move(call), path, options, dy, {dangle, dssm, dk, dv}, std::move(gradients), checkpoints);
  return results;
}

}  // namespace mamba3::bindings
#endif
