// The layer between its two projections: the prologue, and then the scan on views of the projection.
#if defined(CUDA_KERNEL)
#include "bindings/layer.h"

#include <torch/csrc/stable/ops.h>

#include "bindings/card.h"
#include "bindings/scan.h"
#include "mamba3/layer/prologue.h"

namespace mamba3::bindings {
namespace {

layer::Weights weights_in(const LayerTensors& tensors) {
  return {view_of<1>(tensors.dt_bias), {view_of<1>(tensors.B_weight), view_of<1>(tensors.C_weight)}};
}

layer::Prepared prepared_in(const CallTensors& call) {
  const auto floats = [](const OptionalTensor& tensor) { return static_cast<float*>(tensor->data_ptr()); };
  return {{call.k->data_ptr(), call.q->data_ptr()}, floats(call.adt), floats(call.dt), floats(call.trap)};
}

// Compact tensors of one shape from one allocation, each aligned as if it had its own.
void allocate_together(std::initializer_list<OptionalTensor*> tensors, const Tensor& like,
                       const std::vector<int64_t>& sizes, std::optional<ScalarType> dtype) {
  constexpr int64_t kAlignment = 256;  // elements
  const std::vector<int64_t> strides = compact_strides(sizes);
  const int64_t each = ceil_div(sizes[0] * strides[0], kAlignment) * kAlignment;
  const Tensor whole = empty(like, {std::ssize(tensors) * each}, dtype);
  int64_t first = 0;
  for (OptionalTensor* tensor : tensors) {
    *tensor = window(whole, first, sizes, strides);
    first += each;
  }
}

class Layer {
 public:
  Layer(LayerTensors tensors, const OptionalTensor& starts, const OptionalTensor& cu_seqlens, const LayerSizes& sizes,
        const layer::Settings& settings)
      : tensors_(std::move(tensors)), cu_seqlens_(cu_seqlens), card_(*tensors_.projected) {
    if (!tensors_.projected->is_contiguous()) tensors_.projected = compact_copy(*tensors_.projected);
    const Tensor& projected = *tensors_.projected;
    params_ = {.shape = tensors_.shape(sizes),
               .settings = settings,
               .projected = projected.data_ptr(),
               .pitch = projected.size(2),
               .starts = view_of<2>(starts),
               .weights = weights_in(tensors_)};
  }

  const LayerTensors& tensors() const { return tensors_; }

  Options options(double norm_eps, bool tf32, bool batch_invariant = false) const {
    return {.interleaved = !tensors_.mimo_x,
            .squash_angles = true,
            .norm_eps = float(norm_eps),
            .tf32 = tf32,
            .batch_invariant = batch_invariant};
  }

  // The scan's view of the layer's tensors, or of their gradients. What the prologue handles is only allocated.
  CallTensors scan_tensors(const LayerTensors& from) const {
    const Shape& s = params_.shape;
    const layer::Columns columns(s);
    const Tensor& projected = *from.projected;
    const auto part = [&](int64_t first, int64_t heads, int64_t size) {
      const int64_t pitch = params_.pitch;
      return window(projected, first, {s.batch, s.seqlen, heads, size}, {s.seqlen * pitch, pitch, size, 1});
    };
    CallTensors call;
    allocate_together({&call.q, &call.k}, projected, {s.batch, s.seqlen, s.rank, s.groups, s.d_state}, {});
    allocate_together({&call.adt, &call.dt, &call.trap}, projected, {s.batch, s.heads, s.seqlen}, ScalarType::Float);
    call.z = part(columns.z, s.heads, s.headdim);
    call.v = part(columns.x, s.heads, s.headdim);
    if (s.angles > 0) call.angles = part(columns.angles, 1, s.angles);
    call.q_bias = from.C_bias;
    call.k_bias = from.B_bias;
    call.mimo_v = from.mimo_x;
    call.mimo_z = from.mimo_z;
    call.mimo_o = from.mimo_o;
    call.D = from.D;
    call.norm_weight = from.norm_weight;
    call.state = from.state;
    call.cu_seqlens = cu_seqlens_;
    return call;
  }

  // Returns the scan's inputs.
  CallTensors run_prologue() const {
    const CallTensors call = scan_tensors(tensors_);
    check_launch("prologue", layer::launch_prologue(params_for(call), card_.stream));
    return call;
  }

  void run_prologue_backward(const CallTensors& from_scan, const LayerTensors& gradients) const {
    const Tensor sums = empty(*gradients.projected, {layer::partial_sum_count(params_.shape)}, ScalarType::Float);
    const layer::PrologueGradients to{gradients.projected->data_ptr(), weights_in(gradients),
                                      static_cast<float*>(sums.data_ptr())};
    check_launch("prologue's backward", layer::launch_prologue_backward(params_for(from_scan), to, card_.stream));
    const int64_t width = layer::Columns(params_.shape).width;
    if (params_.pitch == width) return;
    Tensor dprojected = *gradients.projected;
    Tensor padding = torch::stable::narrow(dprojected, 2, width, params_.pitch - width);
    torch::stable::zero_(padding);
  }

 private:
  layer::PrologueParams params_for(const CallTensors& call) const {
    layer::PrologueParams params = params_;
    params.prepared = prepared_in(call);
    return params;
  }

  LayerTensors tensors_;
  OptionalTensor cu_seqlens_;
  OnCard card_;
  layer::PrologueParams params_;
};

}  // namespace

std::vector<Tensor> layer_forward(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts,
                                  OptionalTensor cu_seqlens, std::string path, bool tf32, int64_t headdim,
                                  int64_t ngroups, int64_t num_angles, double B_eps, double C_eps, double norm_eps,
                                  double A_floor, bool softplus_A, bool return_state, bool batch_invariant,
                                  int64_t checkpoint_bytes) {
  const Layer layer({std::move(tensors), present}, starts, cu_seqlens, {headdim, ngroups, num_angles},
                    {{float(B_eps), float(C_eps)}, float(A_floor), softplus_A});
  return run_scan_forward(layer.run_prologue(), path, layer.options(norm_eps, tf32, batch_invariant), return_state,
                          checkpoint_bytes);
}

Tensor layer_prefill(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts, OptionalTensor cu_seqlens,
                     std::string path, bool tf32, int64_t headdim, int64_t ngroups, int64_t num_angles, double B_eps,
                     double C_eps, double norm_eps, double A_floor, bool softplus_A, Tensor angle, Tensor ssm, Tensor k,
                     Tensor v, OptionalTensor slots, OptionalTensor has_state, OptionalTensor out_slots,
                     OptionalTensor y, bool batch_invariant) {
  const Layer layer({std::move(tensors), present}, starts, cu_seqlens, {headdim, ngroups, num_angles},
                    {{float(B_eps), float(C_eps)}, float(A_floor), softplus_A});
  CallTensors call = layer.run_prologue();
  call.state = {angle, ssm, k, v};
  return run_scan_prefill(std::move(call), path, layer.options(norm_eps, tf32, batch_invariant),
                          {slots, has_state, out_slots, y});
}

// Runs the prologue again, which costs far less than keeping its results.
std::vector<Tensor> layer_backward(std::vector<Tensor> tensors, int64_t present, OptionalTensor starts,
                                   OptionalTensor cu_seqlens, std::string path, bool tf32, int64_t headdim,
                                   int64_t ngroups, int64_t num_angles, double B_eps, double C_eps, double norm_eps,
                                   double A_floor, bool softplus_A, int64_t wanted, Tensor dy, OptionalTensor dangle,
                                   OptionalTensor dssm, OptionalTensor dk, OptionalTensor dv,
                                   OptionalTensor checkpoints) {
  const Layer layer({std::move(tensors), present}, starts, cu_seqlens, {headdim, ngroups, num_angles},
                    {{float(B_eps), float(C_eps)}, float(A_floor), softplus_A});
  LayerTensors gradients = layer.tensors();
  const std::vector<Tensor> results = allocate_gradients(gradients.fields(), wanted);
  if (!gradients.projected) gradients.projected = compact_like(*layer.tensors().projected);
  const CallTensors from_scan = layer.scan_tensors(gradients);
  run_scan_backward(layer.run_prologue(), path, layer.options(norm_eps, tf32), dy, {dangle, dssm, dk, dv}, from_scan,
                    checkpoints);
  layer.run_prologue_backward(from_scan, gradients);
  return results;
}

}  // namespace mamba3::bindings
#endif
