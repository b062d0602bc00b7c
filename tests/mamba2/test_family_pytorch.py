"""What PyTorch's machinery, and a card under load, may do to each of the ops."""

import pytest
import torch
from support import assert_equal, capture, compile_counting_graphs, m3
from support.family import (
    BF16,
    CONV,
    MIX,
    NORM,
    SSD,
    as_tuple,
    assert_close,
    evaluate,
    floats_of,
    map_floats,
    on_both,
    random_cotangents,
    seq_idx_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


def ssd_documents(device, seqlen):
    documents = seq_idx_of([[3, seqlen - 3], [seqlen]], device)
    return SSD.make_call(device, seqlen=seqlen, seq_idx=documents, return_final_states=True)


def conv_states(device, seqlen):
    states = torch.randn(2, 12, 3, device=device)
    return CONV.make_call(device, seqlen=seqlen, channels_last=False, initial_states=states, return_final_states=True)


def norm_stream(device, seqlen):
    return NORM.make_call(device, BF16, seqlen=seqlen, options=["residual"], prenorm=True, residual_in_fp32=True)


CASES = {
    "ssd": SSD,
    "ssd_documents": SSD._replace(make_call=ssd_documents),
    "conv": CONV,
    "conv_states": CONV._replace(make_call=conv_states),
    "norm_stream": NORM._replace(make_call=norm_stream),
    "norm_gate": NORM._replace(
        make_call=lambda device, seqlen: NORM.make_call(device, seqlen=seqlen, options=["bias", "z"], group_size=50)
    ),
    "mix": MIX,
}
each_op = pytest.mark.parametrize("op", CASES.values(), ids=CASES.keys())


def prepare(op, device, seqlen=21):
    """A call, cotangents for it, and its results when run plainly."""
    call = op.make_call(device, seqlen=seqlen)
    cotangents = random_cotangents(op.run, call)
    return call, cotangents, evaluate(op.run, call, cotangents)


@on_both
@each_op
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_a_second_backward(device, op, reentrant):
    call, cotangents, want = prepare(op, device)
    leaves = {name: x.detach().requires_grad_() for name, x in floats_of(call).items()}

    def run(*tensors):
        return op.run(**{**call, **dict(zip(leaves, tensors))})

    outputs = as_tuple(checkpoint(run, *leaves.values(), use_reentrant=reentrant))
    for _ in range(2):
        torch.autograd.backward(outputs, cotangents, retain_graph=True)
    assert_equal({name: leaf.grad for name, leaf in leaves.items()}, {name: 2 * want[name] for name in leaves})


@on_both
@each_op
def test_one_gradient_at_a_time(device, op):
    call, cotangents, want = prepare(op, device)
    got = {name: evaluate(op.run, call, cotangents, [name])[name] for name in floats_of(call)}
    assert_close(got, {name: want[name] for name in got}, call["x"].dtype)


@on_both
@each_op
def test_autocast_and_inference_mode_change_nothing(device, op):
    call, cotangents, want = prepare(op, device)
    with torch.autocast(device, BF16):
        assert_equal(evaluate(op.run, call, cotangents), want)
    with torch.inference_mode():
        assert torch.equal(as_tuple(op.run(**map_floats(torch.clone, call)))[0], want["out0"])


@on_both
@each_op
def test_one_compiled_graph_serves_every_length(device, op):
    compiled, counter = compile_counting_graphs(op.run)

    def with_dynamic_length(**call):
        for name in op.token_axes.keys() & call.keys():
            torch._dynamo.mark_dynamic(call[name], op.token_axes[name])
        return compiled(**call)

    for seqlen in (21, 77):
        call, cotangents, want = prepare(op, device, seqlen)
        assert_close(evaluate(with_dynamic_length, call, cotangents), want, call["x"].dtype)
    assert counter.frame_count == 1


@pytest.mark.gpu
@each_op
def test_opcheck(op):
    names = ("discretize", "causal_conv", "rms_norm", "mix_streams")
    recorded = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == m3._ops.ops.name and func._opname.removesuffix("_backward") in names:
                recorded.append((func, args))
            return func(*args, **(kwargs or {}))

    call, cotangents, _ = prepare(op, "cuda")
    with Record():
        evaluate(op.run, call, cotangents)
    assert len(recorded) == 2
    for differentiable, (func, args) in zip((True, False), recorded):
        leaves = [
            x.detach().requires_grad_(differentiable and x.is_floating_point()) if torch.is_tensor(x) else x
            for x in args
        ]
        torch.library.opcheck(func, leaves)


@pytest.mark.gpu
@each_op
def test_a_graph_on_a_side_stream_replays_with_new_values(op):
    call, cotangents, _ = prepare(op, "cuda")
    graph, got = capture(lambda: evaluate(op.run, call, cotangents))
    call["x"].normal_()
    graph.replay()
    assert_equal(got, evaluate(op.run, call, cotangents))


@pytest.mark.gpu
@each_op
def test_a_second_derivative_is_refused(op):
    call = op.make_call("cuda", seqlen=21)
    x = call["x"].requires_grad_()
    (dx,) = torch.autograd.grad(as_tuple(op.run(**call))[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (SSD, {"seqlen": 1024, "nheads": 72}),
        (CONV, {"dtype": BF16, "seqlen": 2049, "channels": 2048}),
        (CONV, {"dtype": BF16, "seqlen": 2049, "channels": 2048, "channels_last": False}),
        (NORM, {"dtype": BF16, "seqlen": 2049, "channels": 2048, "options": ["bias", "z"]}),
        (MIX, {"seqlen": 513, "channels": 2048}),
    ],
    ids=["ssd", "conv_channels_last", "conv_channels_first", "norm", "mix"],
)
def test_the_same_call_200_times_with_the_card_full(op, sizes):
    call = op.make_call("cuda", **sizes)
    cotangents = random_cotangents(op.run, call)
    want = evaluate(op.run, call, cotangents)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        for name, x in evaluate(op.run, call, cotangents).items():
            differences += (x != want[name]).any()
    assert differences == 0


@pytest.mark.gpu
@each_op
def test_rows_past_two_to_the_31_elements(op):
    call, cotangents, want = prepare(op, "cuda")
    x = call["x"]
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 2**32 * x.element_size():
        pytest.skip("needs more free memory")
    far_apart = x.new_empty(2**31 + x.numel()).as_strided(x.shape, (2**31, *x.stride()[1:])).copy_(x)
    assert_equal(evaluate(op.run, {**call, "x": far_apart}, cotangents), want)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@each_op
def test_a_card_that_is_not_the_current_one(op):
    call, cotangents, want = prepare(op, "cuda")
    moved = {name: x.to("cuda:1") if torch.is_tensor(x) else x for name, x in call.items()}
    got = evaluate(op.run, moved, [dy.to("cuda:1") for dy in cotangents])
    assert_close({name: x.to("cuda:0") for name, x in got.items()}, want, call["x"].dtype)
