"""The backward inside PyTorch: compilation, checkpointing, autocast, streams and graphs."""

import pytest
import torch
from support import (
    CPU,
    CUDA_TORCH,
    HOPPER,
    PORTABLE,
    assert_close,
    assert_equal,
    capture,
    cases,
    compile_counting_graphs,
    exact,
    exact_gradients,
    explicit_gradients,
    gradients,
    m3,
    make_call,
    map_tensors,
    on,
    outputs,
    random_cotangents,
    tensors_of,
    with_dynamic_length,
    with_tensors,
    without,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize(
    "specs",
    [
        [{"seqlen": seqlen, "state": True} for seqlen in (70, 9, 64, 2000)],
        [{"lengths": lengths, "rank": 4, "norm": True} for lengths in [(30, 0, 41, 2), (5, 6), cases.RAGGED]],
    ],
    ids=["dense", "packed"],
)
def test_one_compiled_graph_serves_every_length(target, specs):
    compiled, counter = compile_counting_graphs(lambda **call: m3.forward(**call, path=target.path))
    for spec in specs:
        call = make_call(target, **spec)
        cotangents = random_cotangents(target, call, return_state="initial_state" in call)
        got = gradients(lambda **leaves: compiled(**with_dynamic_length(leaves)), call, cotangents)
        assert_equal(got, gradients(target.forward, call, cotangents))
    assert counter.frame_count == 1


@on(CPU, HOPPER, PORTABLE)
def test_explicit_backward_compiles(target):
    compiled, _ = compile_counting_graphs(lambda dy, **call: m3.backward(dy, **call, path=target.path))
    call = make_call(target, state=True)
    cotangents = random_cotangents(target, call)
    assert_equal(explicit_gradients(compiled, call, cotangents), explicit_gradients(target.backward, call, cotangents))


@on(CPU, HOPPER, PORTABLE, CUDA_TORCH)
def test_under_a_dispatch_mode(target):
    call = make_call(target, seqlen=200, rank=2, state=True, norm=True)
    cotangents = random_cotangents(target, call)
    with FlopCounterMode(display=False):
        got = gradients(target.forward, call, cotangents)
    assert_equal(got, gradients(target.forward, call, cotangents))


def operator_arguments(call):
    required = [call.pop(name) for name in ("q", "k", "v", "adt", "dt", "trap")]
    inputs, options, _ = m3._scan.inputs.check_inputs("forward", required, without(call, "initial_state", "cu_seqlens"))
    return (*m3._scan.call.pack([*inputs, *(call["initial_state"] or ())]), call["cu_seqlens"]), options


def assert_passes_opcheck(operator, *arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@on(CPU, CUDA_TORCH)
def test_opcheck_of_the_torch_path(target):
    call = map_tensors(torch.Tensor.requires_grad_, make_call(target, lengths=(70, 0, 3), rank=2, state=True))
    packed, options = operator_arguments(call)
    assert_passes_opcheck(m3._ops.ops.torch_forward, *packed, None, *options)


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize("return_state", [False, True])
def test_opcheck_of_the_scan_forward(target, return_state):
    call = map_tensors(torch.Tensor.requires_grad_, make_call(target, lengths=(70, 0, 3), rank=2, state=True))
    packed, options = operator_arguments(call)
    assert_passes_opcheck(m3._ops.ops.scan_forward, *packed, target.path, False, *options, return_state)


@on(HOPPER, PORTABLE)
def test_opcheck_of_the_scan_backward(target):
    call = make_call(target, lengths=(70, 0, 3), rank=2, state=True)
    cotangents = random_cotangents(target, call).values()
    packed, options = operator_arguments(call)
    assert_passes_opcheck(m3._ops.ops.scan_backward, *packed, target.path, False, *options, packed[1], *cotangents)


@on(HOPPER, PORTABLE)
def test_opcheck_of_the_scan_prefill(target):
    call = make_call(target, lengths=(70, 0, 3), rank=2, state=True)
    packed, options = operator_arguments({**call, "initial_state": None})
    slots = torch.tensor([2, 0, -1], device=target.device)
    assert_passes_opcheck(
        m3._ops.ops.scan_prefill, *packed, target.path, False, *options, *call["initial_state"], slots, None
    )


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, reentrant):
    call = make_call(target, lengths=(70, 9), rank=2, state=True)
    cotangents = random_cotangents(target, call)
    leaves = {name: x.detach().requires_grad_() for name, x in tensors_of(call).items()}

    def block(*tensors):
        return tuple(outputs(target.forward, with_tensors(call, dict(zip(leaves, tensors)))).values())

    torch.autograd.backward(checkpoint(block, *leaves.values(), use_reentrant=reentrant), list(cotangents.values()))
    assert_equal({name: leaf.grad for name, leaf in leaves.items()}, gradients(target.forward, call, cotangents))


@on(CPU, HOPPER, PORTABLE)
def test_backward_twice_with_retain_graph(target):
    call = map_tensors(torch.Tensor.requires_grad_, make_call(target, state=True))
    leaves, results = tensors_of(call), list(outputs(target.forward, call).values())
    for _ in range(2):
        cotangents = random_cotangents(target, call)
        got = torch.autograd.grad(results, list(leaves.values()), list(cotangents.values()), retain_graph=True)
        assert_equal(dict(zip(leaves, got)), gradients(target.forward, call, cotangents))


@on(CPU, HOPPER, PORTABLE, CUDA_TORCH)
def test_autocast_with_float32_parameters_changes_nothing(target):
    call = make_call(target, rank=2, norm=True)
    cotangents = random_cotangents(target, call)
    with torch.autocast(target.device, torch.bfloat16):
        got = gradients(target.forward, call, cotangents)
    assert_equal(got, gradients(target.forward, call, cotangents))


@on(CPU, HOPPER, PORTABLE)
def test_one_tensor_given_twice(target):
    def tied(forward):
        return lambda **call: forward(**call, k=call["q"], z=call["v"])

    call = make_call(target)
    cotangents = random_cotangents(target, call, return_state=False)
    call = without(call, "k", "z")
    want = gradients(tied(exact), map_tensors(torch.Tensor.double, call), cotangents)
    assert_close(gradients(tied(target.forward), call, cotangents), want, target.dtype)


@on(CPU, HOPPER, PORTABLE)
def test_nothing_is_saved_when_no_gradient_is_needed(target):
    call, saved = make_call(target), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        target.forward(**call)
        assert not saved
        target.forward(**{**call, "v": call["v"].requires_grad_()})
        assert saved


@on(CPU, HOPPER, PORTABLE)
def test_an_input_overwritten_before_the_backward_is_noticed(target):
    call = make_call(target)
    y = target.forward(**{**call, "q": call["q"].requires_grad_()})
    call["v"].zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@on(HOPPER, PORTABLE)
def test_a_second_derivative_is_refused(target):
    call = map_tensors(torch.Tensor.requires_grad_, make_call(target))
    with pytest.raises(RuntimeError, match=r"(?i)second|twice|double"):
        (dq,) = torch.autograd.grad(target.forward(**call).square().sum(), call["q"], create_graph=True)
        dq.square().sum().backward()


@on(CPU)
def test_the_torch_path_has_second_derivatives(target):
    def gradient_of_a_gradient(forward):
        def dk(**call):
            return torch.autograd.grad(forward(**call).square().sum(), call["k"], create_graph=True)[0]

        return gradients(dk, call, {"y": torch.ones_like(call["k"])})

    call = make_call(target, seqlen=20, chunk_size=8, dtype=torch.float64, state=True)
    assert_close(gradient_of_a_gradient(target.forward), gradient_of_a_gradient(exact), torch.float64)


@on(HOPPER, PORTABLE, CUDA_TORCH)
@pytest.mark.parametrize("scale", [1, 40], ids=["short", "split"])
def test_graph_replay_of_forward_and_backward_with_new_bounds(target, scale):
    call = make_call(target, lengths=[scale * n for n in (50, 100, 50)], nheads=2, state=True)
    cotangents = random_cotangents(target, call)
    graph, got = capture(lambda: gradients(target.forward, call, cotangents))
    for bounds in ([0, 1, 1, 200], [10, 20, 90, 150]):
        call["cu_seqlens"].copy_(scale * torch.tensor(bounds))
        call["v"].normal_()
        graph.replay()
        assert_close(got, exact_gradients(call, cotangents), target.dtype)


@on(HOPPER, PORTABLE, CUDA_TORCH)
def test_a_side_stream(target):
    call = make_call(target)
    dy = random_cotangents(target, call, return_state=False)["y"]
    want, late_dy, stream = gradients(target.forward, call, {"y": dy}), torch.zeros_like(dy), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel launched on any other stream would run before dy arrives.
        torch.cuda._sleep(50_000_000)
        got = gradients(target.forward, call, {"y": late_dy.copy_(dy)})
    stream.synchronize()
    assert_equal(got, want)


@on(HOPPER, PORTABLE)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one(target):
    call = make_call(target._replace(device="cuda:1"), state=True)
    with torch.cuda.device(0):
        cotangents = random_cotangents(target, call)
        got = explicit_gradients(target.backward, call, cotangents)
    assert_close(got, exact_gradients(call, cotangents), target.dtype)
