// The decode step: fill in the parameters and launch. It allocates nothing and copies nothing.
#if defined(CUDA_KERNEL)
#include "bindings/step.h"

#include <set>

#include "bindings/card.h"
#include "mamba3/step/ring_layout.h"

namespace mamba3::bindings {
namespace {

using Signature = std::vector<int64_t>;

constexpr size_t kMaxSignatures = 4096;

struct Signatures {
  std::set<Signature> checked;
  Signature latest;  // kept for its room, so that a known call allocates nothing
};

thread_local Signatures signatures;

step::RingParams ring_of(const StepTargets& targets, const Shape& s) {
  const step::RingParams ring{view_of<3>(targets.ring), view_of<1>(targets.positions), static_cast<int>(targets.window),
                              static_cast<int>(targets.draft)};
  STD_TORCH_CHECK(ring.positions && ring.window >= 1 && ring.window <= step::kMaxWindow &&
                      ring.draft >= std::max<int64_t>(s.seqlen, 1) && ring.draft <= step::kMaxDraft &&
                      targets.ring->size(2) * 4 == step::RingLayout(s, ring.window, ring.draft).bytes(),
                  "mamba3: the ring does not fit the call");
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(ring.entries.data) % step::kVectorBytes == 0,
                  "ring.entries: expected memory that is aligned to 16 bytes");
  return ring;
}

bool run_step(bool is_checked, std::vector<Tensor>& tensors, int64_t present, const Options& options,
              const StepTargets& targets) {
  if (!is_known(is_checked, {present, options.keep_ranks}, tensors, targets)) return false;
  const CallTensors call(std::move(tensors), present, std::nullopt);
  launch_step({.shape = call.shape(),
               .in = call.inputs(),
               .options = options,
               .y = view_with_axes(targets.y, {true, call.has_token_axis(), options.keep_ranks, true, true})},
              targets);
  return true;
}

}  // namespace

bool is_known(bool is_checked, std::initializer_list<int64_t> settings, const std::vector<Tensor>& tensors,
              const StepTargets& targets) {
  Signature& signature = signatures.latest;
  std::set<Signature>& checked = signatures.checked;
  signature = settings;
  const auto add = [&](const Tensor& x, bool is_written) {
    const auto sizes = x.sizes();
    int32_t dtype;  // as a bare number: scalar_type() asks torch for each dtype's number in turn
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
    signature.insert(signature.end(), {std::ssize(sizes), dtype, x.is_cuda(), x.get_device_index()});
    signature.insert(signature.end(), sizes.begin(), sizes.end());
    if (!is_written) return;
    const auto strides = x.strides();
    signature.insert(signature.end(), strides.begin(), strides.end());
  };
  const StateTensors& pool = targets.pool;
  for (const Tensor& x : tensors) add(x, false);
  for (const OptionalTensor* x : {&pool.angle, &pool.ssm, &pool.k, &pool.v, &targets.y}) add(**x, true);
  for (const OptionalTensor* x :
       {&targets.slots, &targets.out_slots, &targets.seed, &targets.cu_seqlens, &targets.positions, &targets.ring}) {
    *x ? add(**x, x == &targets.ring) : signature.push_back(-1);
  }
  if (targets.ring) signature.insert(signature.end(), {targets.window, targets.draft});
  if (!is_checked) return checked.contains(signature);
  if (checked.size() >= kMaxSignatures) checked.clear();
  checked.insert(signature);
  return true;
}

void launch_step(step::StepParams params, const StepTargets& targets) {
  const OnCard card(*targets.pool.ssm);
  params.rows = targets.pool.ssm->size(0);
  params.stores_every_token = has_axes(targets.out_slots, 2);
  if (targets.cu_seqlens) {
    STD_TORCH_CHECK(params.shape.seqlen <= INT32_MAX, "mamba3: packed drafts have fewer than 2^31 tokens in all");
    const int64_t longest = targets.ring                ? targets.draft
                            : params.stores_every_token ? targets.out_slots->size(1)
                                                        : step::kMaxDraft;
    params.pack(view_of<1>(targets.cu_seqlens), targets.cu_seqlens->size(0) - 1,
                std::min<int64_t>(longest, step::kMaxDraft));
  }
  STD_TORCH_CHECK(params.shape.seqlen <= step::kMaxDraft, "mamba3: a draft has at most ", step::kMaxDraft, " tokens");
  STD_TORCH_CHECK(params.rows <= UINT32_MAX, "mamba3: a pool has fewer than 2^32 rows, got ", params.rows);
  params.pool = targets.pool.views();
  params.slots = view_of<1>(targets.slots);
  params.seed_per_sequence = has_axes(targets.seed, 2);
  const View<2> seed = view_with_axes(targets.seed, {!has_axes(targets.seed, 0), params.seed_per_sequence});
  params.seed = {seed.data, {seed.stride[0]}, seed.element};
  params.out_slots = view_with_axes(targets.out_slots, {true, params.stores_every_token});
  if (!targets.ring) return check_launch("step", step::launch_step(params, card.device, card.stream));
  params.ring = ring_of(targets, params.shape);
  check_launch("step", step::launch_ring_step(params, card.device, card.stream));
}

void portable_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                   bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                   OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                   OptionalTensor positions, int64_t window, int64_t draft) {
  run_step(true, tensors, present, {interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps)},
           {{angle, ssm, k, v}, y, slots, out_slots, seed, cu_seqlens, ring, positions, window, draft});
}

bool repeat_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                 bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                 OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                 OptionalTensor positions, int64_t window, int64_t draft) {
  return run_step(false, tensors, present, {interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps)},
                  {{angle, ssm, k, v}, y, slots, out_slots, seed, cu_seqlens, ring, positions, window, draft});
}

void flush(Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor ring, int64_t window, int64_t draft, ScalarType dtype,
           Tensor positions, OptionalTensor slots, OptionalTensor out_slots, OptionalTensor mimo_v,
           OptionalTensor seed) {
  const Shape shape{.batch = positions.size(0),
                    .sequences = positions.size(0),
                    .heads = static_cast<int>(ssm.size(1)),
                    .groups = 1,
                    .headdim = static_cast<int>(ssm.size(2)),
                    .d_state = static_cast<int>(ssm.size(3)),
                    .angles = static_cast<int>(angle.size(2)),
                    .rank = k.dim() == 4 ? static_cast<int>(k.size(1)) : 1,
                    .dtype = dtype == ScalarType::BFloat16 ? DType::kBFloat16
                             : dtype == ScalarType::Half   ? DType::kFloat16
                                                           : DType::kFloat32};
  launch_step({.shape = shape, .in = {.mimo_v = view_of<3>(mimo_v)}},
              {{angle, ssm, k, v}, {}, slots, out_slots, seed, {}, ring, positions, window, draft});
}

}  // namespace mamba3::bindings
#endif
