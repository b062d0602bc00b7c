// The decode step: fill in the parameters and launch. It allocates nothing and copies nothing.
#if defined(CUDA_KERNEL)
#include "bindings/step.h"

#include <set>

#include "bindings/card.h"
#include "mamba3/step/geometry.h"

namespace mamba3::bindings {
namespace {

using Signature = std::vector<int64_t>;

constexpr size_t kMaxSignatures = 4096;

struct Signatures {
  std::set<Signature> checked;
  Signature latest;  // kept for its room, so that a known call allocates nothing
};

thread_local Signatures signatures;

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
  for (const OptionalTensor* x : {&targets.slots, &targets.out_slots, &targets.seed}) {
    *x ? add(**x, false) : signature.push_back(-1);
  }
  if (!is_checked) return checked.contains(signature);
  if (checked.size() >= kMaxSignatures) checked.clear();
  checked.insert(signature);
  return true;
}

void launch_step(step::StepParams params, const StepTargets& targets) {
  const OnCard card(*targets.y);
  params.rows = targets.pool.ssm->size(0);
  STD_TORCH_CHECK(params.shape.seqlen <= step::kMaxDraft, "mamba3: a draft has at most ", step::kMaxDraft, " tokens");
  STD_TORCH_CHECK(params.rows <= UINT32_MAX, "mamba3: a pool has fewer than 2^32 rows, got ", params.rows);
  params.pool = targets.pool.views();
  params.slots = view_of<1>(targets.slots);
  params.seed = view_with_axes(targets.seed, {has_axes(targets.seed, 1)});
  params.stores_every_token = has_axes(targets.out_slots, 2);
  params.out_slots = view_with_axes(targets.out_slots, {true, params.stores_every_token});
  check_launch("step", step::launch_step(params, card.device, card.stream));
}

void portable_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                   bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                   OptionalTensor out_slots, OptionalTensor seed) {
  run_step(true, tensors, present, {interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps)},
           {{angle, ssm, k, v}, y, slots, out_slots, seed});
}

bool repeat_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                 bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                 OptionalTensor out_slots, OptionalTensor seed) {
  return run_step(false, tensors, present, {interleaved, squash_angles, keep_ranks, static_cast<float>(norm_eps)},
                  {{angle, ssm, k, v}, y, slots, out_slots, seed});
}

}  // namespace mamba3::bindings
#endif
