"""`Mamba3` among PyTorch's own machinery."""

import pytest
import torch
from support import (
    CPU,
    HOPPER,
    KERNELS,
    assert_equal,
    capture,
    compile_counting_graphs,
    m3,
    on,
    poisoned_memory,
    siso_and_mimo,
)
from support.layer import (
    EVERYWHERE,
    assert_output,
    assert_results,
    check_layer,
    exact_layer,
    exact_results,
    make_input,
    make_layer,
    results_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@on(*KERNELS)
@siso_and_mimo
def test_one_operator_runs_between_the_projections(target, rank):
    layer = make_layer(target, rank=rank, is_outproj_norm=True, d_state=64)
    u = make_input(layer, 2, 20)
    with Recorder() as recorder:
        results_of(layer, layer, u, u)
    names = [op.overloadpacket.__name__ for op, _ in recorder.calls if not op.is_view]
    expected = ["mm", "layer_forward", "mm", "mm", "mm", "layer_backward", "mm", "mm"]
    assert [name for name in names if name != "_unsafe_view"] == expected


@on(*KERNELS)
def test_opcheck(target):
    layer = make_layer(target, rank=2, is_outproj_norm=True)
    u, cache = make_input(layer, 2, 20), layer.allocate_inference_cache(2)
    with Recorder() as recorder:
        results_of(lambda u: layer.forward_with_state(u, cache)[0], layer, u, u)
        layer.prefill(u, cache)
    calls = [(op, args) for op, args in recorder.calls if op.overloadpacket.__name__.startswith("layer_")]
    assert len(calls) == 3
    for op, (tensors, *rest) in calls:
        is_differentiable = op.overloadpacket.__name__ == "layer_forward"
        rest = [x.detach() if isinstance(x, torch.Tensor) else x for x in rest]
        torch.library.opcheck(op, ([x.detach().requires_grad_(is_differentiable) for x in tensors], *rest))


@on(CPU, HOPPER)
@siso_and_mimo
def test_parameters_cast_to_bfloat16(target, rank):
    check_layer(make_layer(target, rank=rank).bfloat16(), seqlen=30)


@on(CPU, HOPPER)
@pytest.mark.parametrize("stored, computed", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast(target, stored, computed):
    layer = make_layer(target, rank=2, is_outproj_norm=True).to(stored)
    u, dy = make_input(layer, 2, 30), make_input(layer, 2, 30)
    autocast = torch.autocast(target.device, computed)
    got = results_of(autocast(layer.forward), layer, u, dy)
    assert got["y"].dtype == computed
    assert_results(got, exact_results(layer, u, dy), computed)

    with autocast:
        cache = layer.allocate_inference_cache(2, dtype=None if stored == torch.float32 else computed)
        decoded = [layer.prefill(u[:, :29], cache), layer.step(u[:, 29:], *cache)[0]]
    assert_output(torch.cat(decoded, 1), exact_layer(layer, u)[0], computed)


@on(*EVERYWHERE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    layer = make_layer(target, rank=2)
    u, dy = make_input(layer, 2, 30).requires_grad_(), make_input(layer, 2, 30)
    y = checkpoint(layer, u, use_reentrant=reentrant)
    y.backward(dy)
    got = {"y": y, "u": u.grad, **{name: x.grad for name, x in layer.named_parameters()}}
    assert_equal(got, results_of(layer, layer, u, dy))


@on(*EVERYWHERE)
def test_backward_twice(target):
    layer = make_layer(target)
    u = make_input(layer, 2, 30).requires_grad_()
    loss = layer(u).sum()
    first, second = (torch.autograd.grad(loss, [u, layer.dt_bias], retain_graph=True) for _ in range(2))
    assert_equal(dict(enumerate(first)), dict(enumerate(second)))


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", ["dt_bias", "C_norm.weight", "B_bias", "D", "mimo_z", "in_proj.weight"])
def test_one_trainable_parameter(target, name):
    layer = make_layer(target, rank=2)
    u, dy = make_input(layer, 2, 20), make_input(layer, 2, 20)
    want = results_of(layer, layer, u, dy)[name]
    parameter = layer.requires_grad_(False).get_parameter(name).requires_grad_()
    layer(u).backward(dy)
    assert torch.equal(parameter.grad, want)


@on(*EVERYWHERE)
def test_inference_mode(target):
    layer = make_layer(target)
    u = make_input(layer, 2, 20)
    want = layer(u)
    with torch.inference_mode():
        assert torch.equal(layer(u.clone()), want)
        assert_output(layer.prefill(u, layer.allocate_inference_cache(2)), want, target.dtype)


@on(*KERNELS)
def test_an_odd_width_is_padded_so_that_nothing_is_copied(target):
    layer = make_layer(target, nheads=1)
    u = make_input(layer, 2, 20)
    with Recorder() as recorder:
        layer(u)
    ((tensors, *_),) = [args for op, args in recorder.calls if op.overloadpacket.__name__ == "layer_forward"]
    assert layer.in_proj.out_features % 8 != 0 and tensors[0].stride(1) % 8 == 0


class Doubling(torch.nn.Linear):
    def forward(self, u):
        return 2 * super().forward(u)


WRAPPERS = {
    "subclass": lambda linear: setattr(linear, "__class__", Doubling),
    "patch": lambda linear: setattr(linear, "forward", lambda u: 2 * (u @ linear.weight.T)),
    "pre_hook": lambda linear: linear.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "transposing_hook": lambda linear: linear.register_forward_hook(lambda _, u, out: (2 * out).mT.contiguous().mT),
}


@on(*EVERYWHERE)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_projection_of_odd_width_may_be_wrapped(target, wrapper):
    """As LoRA, quantisation and offloading do."""
    layer = make_layer(target, nheads=3)
    u, dy = make_input(layer, 2, 20), make_input(layer, 2, 20)
    want = results_of(lambda u: layer(2 * u), layer, u, dy)
    WRAPPERS[wrapper](layer.in_proj)
    with poisoned_memory(target.device):
        assert_results(results_of(layer, layer, u, dy), want, target.dtype)


@on(*EVERYWHERE)
def test_compiles_to_one_graph_for_every_length(target):
    layer = make_layer(target, nheads=3, rank=2, is_outproj_norm=True)
    compiled, counter = compile_counting_graphs(layer)
    for seqlen in (20, 77):
        u, dy = make_input(layer, 2, seqlen), make_input(layer, 2, seqlen)
        seq_idx = (torch.arange(seqlen, device=target.device) // 9).repeat(2, 1)

        def run(u, module, seq_idx=seq_idx):
            torch._dynamo.mark_dynamic(u, 1)
            torch._dynamo.mark_dynamic(seq_idx, 1)
            return module(u, seq_idx)

        got = results_of(lambda u: run(u, compiled), layer, u, dy)
        assert_results(got, results_of(lambda u: run(u, layer), layer, u, dy), target.dtype)
    assert counter.frame_count == 1


def test_inductor_compiles_seq_idx_without_a_card():
    layer = make_layer(CPU, nheads=2).requires_grad_(False)
    u, seq_idx = make_input(layer, 2, 20), (torch.arange(20) // 9).repeat(2, 1)
    compiled, _ = compile_counting_graphs(layer, "inductor")
    # Probing for vector instructions and precompiling headers take longer than the compilation itself.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert_output(compiled(u, seq_idx), layer(u, seq_idx), CPU.dtype)


@on(*EVERYWHERE)
def test_prefill_and_step_compile(target):
    layer = make_layer(target)
    u, cache = make_input(layer, 2, 21), layer.allocate_inference_cache(2)
    compiled, _ = compile_counting_graphs(lambda: [layer.prefill(u[:, :20], cache), layer.step(u[:, 20:], *cache)[0]])
    assert_output(torch.cat(compiled(), 1), exact_layer(layer, u)[0], target.dtype)


@on(HOPPER)
def test_inductor_under_autocast(target):
    layer = make_layer(target, dtype=torch.float32)
    u, dy = make_input(layer, 2, 70), make_input(layer, 2, 70)
    torch.compiler.reset()
    compiled = torch.autocast("cuda", torch.bfloat16)(torch.compile(layer, fullgraph=True))
    assert_results(results_of(compiled, layer, u, dy), exact_results(layer, u, dy), torch.bfloat16)


@on(*KERNELS)
def test_a_cuda_graph_replays_with_new_documents(target):
    layer = make_layer(target, rank=2)
    u, dy = make_input(layer, 1, 100), make_input(layer, 1, 100)
    seq_idx = torch.zeros(1, 100, dtype=torch.int32, device="cuda")
    bounds = torch.tensor([0, 50, 100], device="cuda")

    def train():
        return results_of(lambda u: layer(u, seq_idx, bounds), layer, u, dy)

    graph, got = capture(train)
    u.normal_()
    seq_idx[:, 70:] = 1
    bounds[1] = 13
    graph.replay()
    assert_equal(got, train())


@on(HOPPER)
def test_a_projection_past_two_billion_elements(target):
    layer = m3.Mamba3(8, expand=1024, device="cuda", dtype=torch.bfloat16)
    u = make_input(layer, 4200, 32).requires_grad_()
    assert u[..., 0].numel() * layer.in_proj.out_features > 2**31
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free device memory")
    y = layer(u)
    (du,) = torch.autograd.grad(y, u, y)
    want = results_of(layer, layer, u[-2:], y[-2:])
    assert_output(y[-2:], want["y"], target.dtype)
    assert_output(du[-2:], want["u"], target.dtype)
