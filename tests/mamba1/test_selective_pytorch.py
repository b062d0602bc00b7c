"""The Mamba-1 scan under PyTorch's machinery, and its refusals."""

import sys

import pytest
import torch
from support import assert_equal, capture, compile_counting_graphs, m3
from support.selective import WIDE, channel_last, cotangents_for, make_scan, on_both, results, tensors_in
from torch.utils.checkpoint import checkpoint

ops = sys.modules[m3.__name__ + "._ops"].ops
NAMES = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state")


def forward_operator(device):
    return ops.selective_forward if device == "cuda" else ops.torch_selective_forward


@on_both
def test_opcheck(device):
    call = make_scan(device, dim=6, length=70, B=2, C="constant", options=("z", "delta_bias", "initial_state"))
    call["u"] = channel_last(call["u"])
    tensors = [call[name].requires_grad_() if name in call else None for name in NAMES]
    torch.library.opcheck(forward_operator(device), (*tensors, True, True))


@on_both
def test_backward_of_a_forward_that_kept_nothing(device):
    def scan(return_last_state, delta_softplus, path, **tensors):
        return forward_operator(device)(*[tensors.get(name) for name in NAMES], delta_softplus, False)[:2]

    call = make_scan(device, B=1, C=1)
    cotangents = cotangents_for(call)
    assert_equal(results(call, cotangents, scan), results(call, cotangents))


@on_both
def test_one_compiled_graph_serves_every_length(device):
    compiled, counter = compile_counting_graphs(m3.selective_scan_fn)

    def scan(**call):
        for name in (*WIDE, "B", "C"):
            torch._dynamo.mark_dynamic(call[name], 2)
        return compiled(**call)

    for length in (70, 9, 130):
        call = make_scan(device, dim=8, length=length)
        cotangents = cotangents_for(call)
        assert_equal(results(call, cotangents, scan), results(call, cotangents))
    assert counter.frame_count == 1


@on_both
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_second_backward_and_few_gradients(device, reentrant):
    call = make_scan(device)
    dy, _ = cotangents_for(call)
    want = results(call, (dy, None))
    A, B = call["A"].requires_grad_(), call["B"].requires_grad_()
    y = checkpoint(lambda A, B: m3.selective_scan_fn(**{**call, "A": A, "B": B}), A, B, use_reentrant=reentrant)
    for _ in range(2):
        A.grad = B.grad = None
        y.backward(dy, retain_graph=True)
        assert torch.equal(A.grad, want["A"]) and torch.equal(B.grad, want["B"])


@on_both
def test_autocast_and_inference_mode_change_nothing(device):
    call = make_scan(device)
    cotangents = cotangents_for(call)
    want = results(call, cotangents)
    with torch.autocast(call["u"].device.type, torch.bfloat16):
        assert_equal(results(call, cotangents), want)
    with torch.inference_mode():
        assert torch.equal(m3.selective_scan_fn(**call), want["y"])


@on_both
def test_second_derivative_raises(device):
    call = make_scan(device, length=4)
    (du,) = torch.autograd.grad(
        m3.selective_scan_fn(**{**call, "u": call["u"].requires_grad_()}).sum(), call["u"], create_graph=True
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        du.sum().backward()


@pytest.mark.gpu
def test_graph_replay_on_a_side_stream():
    call = make_scan("cuda", torch.bfloat16)
    cotangents = cotangents_for(call)
    graph, got = capture(lambda: results(call, cotangents))
    for _ in range(2):
        call["u"].normal_()
        graph.replay()
        assert_equal(got, results(call, cotangents))


MISTAKES = [
    ("u", lambda x: x[0], ValueError),
    ("u", torch.Tensor.long, TypeError),
    ("delta", lambda x: x.mT, ValueError),
    ("delta", torch.Tensor.half, TypeError),
    ("A", torch.Tensor.cfloat, TypeError),
    ("A", torch.Tensor.double, TypeError),
    ("A", lambda x: x[1:], ValueError),
    ("A", lambda x: x[:, :0], ValueError),
    ("A", lambda x: x[:, :1].expand(-1, 257), ValueError),
    ("B", lambda x: x.mT, ValueError),
    ("B", lambda x: x[:, None].expand(-1, 3, -1, -1), ValueError),
    ("B", lambda x: None, TypeError),
    ("C", lambda x: x.repeat(1, 1, 2), ValueError),
    ("C", lambda x: x.to("meta"), ValueError),
    ("D", lambda x: x[None], ValueError),
    ("z", torch.Tensor.bfloat16, TypeError),
    ("delta_bias", lambda x: x[1:], ValueError),
    ("initial_state", lambda x: x[:1], ValueError),
    ("path", lambda _: "hopper", ValueError),
]


@pytest.mark.parametrize(("name", "spoil", "kind"), MISTAKES)
def test_mistakes_are_named(name, spoil, kind):
    call = make_scan("cpu", options=NAMES[5:])
    with pytest.raises(kind, match=f"^{name}: expected"):
        m3.selective_scan_fn(**{**call, name: spoil(call[name])})


def test_forcing_the_kernels_where_they_cannot_run_says_why():
    with pytest.raises(ValueError, match="needs the CUDA build"):
        m3.selective_scan_fn(**tensors_in(make_scan("cpu")), path="portable")
