// The functions behind the ops. Each is defined in bindings/ and registered in torch_binding.cpp.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace mamba3::bindings {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// path, chunk_size, segments, shared_bytes, workspace_bytes, reason
using PlanFields = std::tuple<std::string, int64_t, int64_t, int64_t, int64_t, std::string>;

// `sequences` is given for packed input only. `path` forces a path.
PlanFields plan(std::string op, int64_t batch, int64_t seqlen, std::optional<int64_t> sequences, int64_t nheads,
                int64_t ngroups, int64_t headdim, int64_t d_state, int64_t num_angles, int64_t mimo_rank,
                std::string dtype, int64_t major, int64_t minor, int64_t sm_count, std::optional<std::string> path);

// The bytes that a forward would keep for its backward.
int64_t plan_checkpoints(int64_t batch, int64_t seqlen, std::optional<int64_t> sequences, int64_t nheads,
                         int64_t headdim, int64_t d_state, int64_t mimo_rank, std::string dtype, int64_t major,
                         int64_t minor, int64_t sm_count, std::string path);

bool has_cuda_kernels();

// Advances rows of a pool of states and fills in y. The tensors have the axes that the caller of `step` gave them.
void portable_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                   bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                   OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                   OptionalTensor positions, int64_t window, int64_t draft);

// The same for unchecked arguments: false, with nothing done, unless `portable_step` has had their like on this thread.
bool repeat_step(std::vector<Tensor> tensors, int64_t present, bool interleaved, bool squash_angles, double norm_eps,
                 bool keep_ranks, Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor y, OptionalTensor slots,
                 OptionalTensor out_slots, OptionalTensor seed, OptionalTensor cu_seqlens, OptionalTensor ring,
                 OptionalTensor positions, int64_t window, int64_t draft);

// Folds the rings of rows of a pool into their states. `dtype` is the ring's.
void flush(Tensor angle, Tensor ssm, Tensor k, Tensor v, Tensor ring, int64_t window, int64_t draft,
           torch::headeronly::ScalarType dtype, Tensor positions, OptionalTensor slots, OptionalTensor out_slots,
           OptionalTensor mimo_v, OptionalTensor seed);

// y, followed by the four parts of the state if it is asked for, and by checkpoints for the backward if they have any
// bytes. A negative `checkpoint_bytes` means as many as the planner wants. With fewer, they are left unwritten and
// unread.
std::vector<Tensor> scan_forward(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens,
                                 std::string path, bool tf32, bool interleaved, bool squash_angles, double norm_eps,
                                 bool keep_ranks, bool return_state, bool batch_invariant, int64_t checkpoint_bytes);

// The gradients of the fields whose bits are set in `wanted`. The four after dy are those of the final state.
std::vector<Tensor> scan_backward(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens,
                                  std::string path, bool tf32, bool interleaved, bool squash_angles, double norm_eps,
                                  bool keep_ranks, int64_t wanted, Tensor dy, OptionalTensor dangle,
                                  OptionalTensor dssm, OptionalTensor dk, OptionalTensor dv,
                                  OptionalTensor checkpoints);

// The forward, from and into the rows of a pool of states. Given a `y` to write, it returns a tensor of no elements.
Tensor scan_prefill(std::vector<Tensor> tensors, int64_t present, OptionalTensor cu_seqlens, std::string path,
                    bool tf32, bool interleaved, bool squash_angles, double norm_eps, bool keep_ranks, Tensor angle,
                    Tensor ssm, Tensor k, Tensor v, OptionalTensor slots, OptionalTensor has_state,
                    OptionalTensor out_slots, OptionalTensor y, bool batch_invariant);

}  // namespace mamba3::bindings
