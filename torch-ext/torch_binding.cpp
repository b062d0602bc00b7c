// Schemas and registration. Only this file uses the build's name, so a new name recompiles nothing else.
#include "torch_binding.h"

#include <torch/csrc/stable/library.h>

#include "bindings/causal_conv.h"
#include "bindings/cross_entropy.h"
#include "bindings/layer.h"
#include "bindings/layer_step.h"
#include "bindings/matvec.h"
#include "bindings/mix_streams.h"
#include "bindings/norm.h"
#include "bindings/selective_scan.h"
#include "bindings/ssd.h"
#include "bindings/swiglu.h"
#include "registration.h"

// The bits of `present` say which of the inputs and of the initial state are in `tensors`.
#define SCAN_ARGUMENTS                                                                         \
  "Tensor[] tensors, int present, Tensor? cu_seqlens, str path, bool tf32, bool interleaved, " \
  "bool squash_angles, float norm_eps, bool keep_ranks"

#define FORWARD_CHOICES "bool return_state, bool batch_invariant=False, int checkpoint_bytes=0"

#define BACKWARD_INPUTS \
  "int wanted, Tensor dy, Tensor? dangle, Tensor? dssm, Tensor? dk, Tensor? dv, Tensor? checkpoints=None"

#define PREFILL_TARGETS                                                                              \
  "Tensor(a!) angle, Tensor(b!) ssm, Tensor(c!) k, Tensor(d!) v, Tensor? slots, Tensor? has_state, " \
  "Tensor? out_slots=None, Tensor(e!)? y=None"

#define STEP_TARGETS                                                                                               \
  "Tensor(a!) angle, Tensor(b!) ssm, Tensor(c!) k, Tensor(d!) v, Tensor(e!) y, Tensor? slots, Tensor? out_slots, " \
  "Tensor? seed, Tensor? cu_seqlens=None, Tensor(f!)? ring=None, Tensor? positions=None, int window=0, int draft=0"

#define STEP_ARGUMENTS                                                                         \
  "Tensor[] tensors, int present, bool interleaved, bool squash_angles, float norm_eps, bool " \
  "keep_ranks, " STEP_TARGETS

#define LAYER_STEP_ARGUMENTS                                                                                      \
  "Tensor[] tensors, int headdim, int ngroups, int num_angles, bool is_mimo, bool has_norm, bool softplus_rate, " \
  "float B_eps, float C_eps, float norm_eps, float A_floor, " STEP_TARGETS

#define LAYER_ARGUMENTS                                                                                                \
  "Tensor[] tensors, int present, Tensor? starts, Tensor? cu_seqlens, str path, bool tf32, int headdim, int ngroups, " \
  "int num_angles, float B_eps, float C_eps, float norm_eps, float A_floor, bool softplus_A"

#define SELECTIVE_ARGUMENTS                                                                          \
  "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? delta_bias, " \
  "Tensor? initial_state, bool delta_softplus"

#define SELECTIVE_DOCUMENTS "Tensor? seq_idx=None, Tensor? cu_seqlens=None"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) {
  m.def(
      "plan(str op, int batch, int seqlen, int? sequences, int nheads, int ngroups, int headdim, int d_state, "
      "int num_angles, int mimo_rank, str dtype, int major, int minor, int sm_count, str? path) "
      "-> (str, int, int, int, int, str)");
  m.def(
      "plan_checkpoints(int batch, int seqlen, int? sequences, int nheads, int headdim, int d_state, int mimo_rank, "
      "str dtype, int major, int minor, int sm_count, str path) -> int");
  m.def("has_cuda_kernels() -> bool");
  m.def("portable_step(" STEP_ARGUMENTS ") -> ()");
  m.def("repeat_step(" STEP_ARGUMENTS ") -> bool");
  m.def(
      "flush(Tensor(a!) angle, Tensor(b!) ssm, Tensor(c!) k, Tensor(d!) v, Tensor(e!) ring, int window, int draft, "
      "ScalarType dtype, Tensor positions, Tensor? slots, Tensor? out_slots, Tensor? mimo_v, Tensor? seed) -> ()");
  m.def("layer_step(" LAYER_STEP_ARGUMENTS ") -> ()");
  m.def("repeat_layer_step(" LAYER_STEP_ARGUMENTS ") -> bool");
  m.def("scan_forward(" SCAN_ARGUMENTS ", " FORWARD_CHOICES ") -> Tensor[]");
  m.def("scan_backward(" SCAN_ARGUMENTS ", " BACKWARD_INPUTS ") -> Tensor[]");
  m.def("scan_prefill(" SCAN_ARGUMENTS ", " PREFILL_TARGETS ", bool batch_invariant=False) -> Tensor");
  m.def("selective_forward(" SELECTIVE_ARGUMENTS ", bool keep_checkpoints, " SELECTIVE_DOCUMENTS
        ") -> (Tensor, Tensor, Tensor)");
  m.def("selective_backward(" SELECTIVE_ARGUMENTS ", Tensor checkpoints, Tensor dy, Tensor? dlast, " SELECTIVE_DOCUMENTS
        ") -> Tensor[]");
  m.def(
      "selective_update(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
      "Tensor? dt_bias, bool dt_softplus, Tensor? state_batch_indices) -> Tensor");
  m.def("discretize(Tensor dt, Tensor A, Tensor? bias, bool softplus, float low, float high) -> (Tensor, Tensor)");
  m.def(
      "discretize_backward(Tensor dstep, Tensor dadt, Tensor dt, Tensor A, Tensor? bias, bool softplus, float low, "
      "float high) -> Tensor[]");
  m.def("layer_forward(" LAYER_ARGUMENTS ", " FORWARD_CHOICES ") -> Tensor[]");
  m.def("layer_backward(" LAYER_ARGUMENTS ", " BACKWARD_INPUTS ") -> Tensor[]");
  m.def("layer_prefill(" LAYER_ARGUMENTS ", " PREFILL_TARGETS ", bool batch_invariant=False) -> Tensor");
  m.def("matvec(Tensor x, Tensor weight, bool is_gated) -> Tensor");
  m.def("swiglu(Tensor x) -> Tensor");
  m.def("swiglu_backward(Tensor dy, Tensor x) -> Tensor");
  m.def(
      "cross_entropy_rows(Tensor(a!) logits, Tensor labels, Tensor? scales, Tensor(b!) losses, int ignore_index) -> "
      "()");
  m.def("mix_streams(Tensor h, Tensor x, ScalarType out_dtype) -> Tensor");
  m.def("mix_streams_backward(Tensor dy, Tensor h, Tensor x, bool wants_dh, bool wants_dx) -> Tensor[]");
  m.def(
      "causal_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? history, Tensor? seq_idx, bool silu, bool "
      "channels_last, int dilation=1) -> Tensor");
  m.def(
      "causal_conv_backward(Tensor dy, Tensor x, Tensor weight, Tensor? bias, Tensor? history, Tensor? seq_idx, bool "
      "silu, bool channels_last, int dilation=1) -> Tensor[]");
  m.def(
      "causal_conv_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu, Tensor? positions, "
      "Tensor? slots, int dilation=1) -> Tensor");
  m.def(
      "rms_norm(Tensor x, Tensor weight, Tensor? bias, Tensor? z, Tensor? residual, ScalarType? stream_dtype, int "
      "true_size, float eps, bool norm_before_gate, bool centered=False) -> Tensor[]");
  m.def(
      "rms_norm_backward(Tensor dy, Tensor? dsum, Tensor sum, Tensor weight, Tensor? bias, Tensor? z, bool "
      "wants_dresidual, int true_size, float eps, bool norm_before_gate, bool centered=False) -> Tensor[]");
}

#if defined(CUDA_KERNEL)
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, m) {
  m.impl("portable_step", TORCH_BOX(&mamba3::bindings::portable_step));
  m.impl("repeat_step", TORCH_BOX(&mamba3::bindings::repeat_step));
  m.impl("flush", TORCH_BOX(&mamba3::bindings::flush));
  m.impl("layer_step", TORCH_BOX(&mamba3::bindings::layer_step));
  m.impl("repeat_layer_step", TORCH_BOX(&mamba3::bindings::repeat_layer_step));
  m.impl("scan_forward", TORCH_BOX(&mamba3::bindings::scan_forward));
  m.impl("scan_backward", TORCH_BOX(&mamba3::bindings::scan_backward));
  m.impl("scan_prefill", TORCH_BOX(&mamba3::bindings::scan_prefill));
  m.impl("selective_forward", TORCH_BOX(&mamba3::bindings::selective_forward));
  m.impl("selective_backward", TORCH_BOX(&mamba3::bindings::selective_backward));
  m.impl("selective_update", TORCH_BOX(&mamba3::bindings::selective_update));
  m.impl("discretize", TORCH_BOX(&mamba3::bindings::discretize));
  m.impl("discretize_backward", TORCH_BOX(&mamba3::bindings::discretize_backward));
  m.impl("layer_forward", TORCH_BOX(&mamba3::bindings::layer_forward));
  m.impl("layer_backward", TORCH_BOX(&mamba3::bindings::layer_backward));
  m.impl("layer_prefill", TORCH_BOX(&mamba3::bindings::layer_prefill));
  m.impl("matvec", TORCH_BOX(&mamba3::bindings::multiply_few));
  m.impl("swiglu", TORCH_BOX(&mamba3::bindings::swiglu_forward));
  m.impl("swiglu_backward", TORCH_BOX(&mamba3::bindings::swiglu_backward));
  m.impl("cross_entropy_rows", TORCH_BOX(&mamba3::bindings::cross_entropy_rows));
  m.impl("mix_streams", TORCH_BOX(&mamba3::bindings::mix_streams));
  m.impl("mix_streams_backward", TORCH_BOX(&mamba3::bindings::mix_streams_backward));
  m.impl("causal_conv", TORCH_BOX(&mamba3::bindings::causal_conv));
  m.impl("causal_conv_backward", TORCH_BOX(&mamba3::bindings::causal_conv_backward));
  m.impl("causal_conv_update", TORCH_BOX(&mamba3::bindings::causal_conv_update));
  m.impl("rms_norm", TORCH_BOX(&mamba3::bindings::rms_norm));
  m.impl("rms_norm_backward", TORCH_BOX(&mamba3::bindings::rms_norm_backward));
}
#endif

// These take no tensors, so no backend's key would be chosen.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, m) {
  m.impl("plan", TORCH_BOX(&mamba3::bindings::plan));
  m.impl("plan_checkpoints", TORCH_BOX(&mamba3::bindings::plan_checkpoints));
  m.impl("has_cuda_kernels", TORCH_BOX(&mamba3::bindings::has_cuda_kernels));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
