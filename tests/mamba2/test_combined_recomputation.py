"""What the combined entry points keep for the backward, and that computing the rest again changes no result."""

import gc
import weakref

import pytest
import torch
from support import assert_equal, compile_counting_graphs, m3
from support.combined import DIM, INNER, SPLIT, inner_call, split_call
from support.family import BF16, F32, assert_close, evaluate, floats_of, normal, on_both, random_cotangents, seq_idx_of
from support.meta import meta_as_card
from torch.utils.checkpoint import checkpoint


def whole_split(device):
    weights = {"rmsnorm_weight": normal(device, F32, DIM), "outproj_weight": normal(device, F32, 5, DIM + 3)}
    return {**split_call(device, mlp=3), **weights, "seq_idx": seq_idx_of([[4, 7], [11]], device)}


CASES = {
    "mamba1": INNER._replace(make_call=lambda device: {**inner_call(device, False), "checkpoint_lvl": 1}),
    "mamba1_channels_last": INNER._replace(make_call=lambda device: {**inner_call(device), "checkpoint_lvl": 1}),
    "mamba2": SPLIT._replace(make_call=whole_split),
}
each_op = pytest.mark.parametrize("op", CASES.values(), ids=CASES.keys())


@pytest.fixture
def plainly(monkeypatch):
    """`evaluate`, with everything kept."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(m3._core.internals, "saved_tensor_hooks_work", lambda: False)
            return evaluate(*arguments)

    return run


def prepare(op, device):
    call = op.make_call(device)
    return call, random_cotangents(op.run, call)


def bytes_kept(function, x, *parameters, **settings):
    """A storage counts again if it is saved again, as it would for hooks that offload."""
    saved = []
    with meta_as_card(9, 0), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(x, *parameters, **settings)
    return sum(x.untyped_storage().nbytes() for x in saved)


def growth(kept_at):
    return (kept_at(2048) - kept_at(1024)) // 1024


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def test_mamba2_keeps_its_input_and_the_output_of_the_scan():
    nheads, headdim, ngroups, d_state = 128, 64, 8, 128
    dim = nheads * headdim
    convolved = dim + 2 * ngroups * d_state

    def kept_at(seqlen):
        tensors = meta(1, seqlen, dim + convolved + nheads), meta(convolved, 4), meta(convolved)
        per_head = [meta(nheads, dtype=F32) for _ in range(3)]
        settings = {"rmsnorm_weight": meta(dim), "outproj_weight": meta(4096, dim), "headdim": headdim}
        return bytes_kept(m3.mamba_split_conv1d_scan_combined, *tensors, *per_head, 256, **settings, ngroups=ngroups)

    assert growth(kept_at) == 2 * (dim + convolved + nheads) + 2 * dim == 52.25 * 1024


@pytest.mark.parametrize("channels_last", [True, False])
def test_mamba1_keeps_neither_the_convolution_nor_delta(channels_last):
    dim, rank, d_state = 2048, 64, 16

    def kept_at(seqlen):
        xz = meta(1, seqlen, 2 * dim).mT if channels_last else meta(1, 2 * dim, seqlen)
        weights = meta(dim, 1, 4), meta(dim), meta(rank + 2 * d_state, dim), meta(dim, rank), meta(1024, dim), None
        return bytes_kept(m3.mamba_inner_fn, xz, *weights, meta(dim, d_state, dtype=F32), checkpoint_lvl=1)

    checkpoints = 4 * dim * d_state // 64
    assert growth(kept_at) == 2 * (2 * dim + rank + 2 * d_state + dim) + checkpoints


@on_both
@each_op
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_the_same_bits_as_with_everything_kept(device, op, autocast, plainly):
    def run(x, **call):  # the backward runs outside of it
        with torch.autocast(device, BF16, enabled=autocast):
            return op.run(x.to(BF16 if autocast else F32), **call)

    call, cotangents = prepare(op, device)
    assert_equal(evaluate(run, call, cotangents), plainly(run, call, cotangents))


@on_both
@each_op
def test_one_gradient_at_a_time(device, op, plainly):
    call, cotangents = prepare(op, device)
    for name in floats_of(call):
        assert_equal(evaluate(op.run, call, cotangents, [name]), plainly(op.run, call, cotangents, [name]))


@on_both
@each_op
@pytest.mark.parametrize("around", ["nothing", "checkpoint", "reentrant", "offloading"])
def test_a_second_backward_inside_other_machinery(device, op, around, plainly):
    call, cotangents = prepare(op, device)
    want = plainly(op.run, call, cotangents)
    leaves = {name: x.detach().requires_grad_() for name, x in floats_of(call).items()}

    def run(*tensors):
        return op.run(**{**call, **dict(zip(leaves, tensors))})

    if around == "offloading":
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().cpu().contiguous(), lambda x: x.to(device)):
            y = run(*leaves.values())
    elif around == "nothing":
        y = run(*leaves.values())
    else:
        y = checkpoint(run, *leaves.values(), use_reentrant=around == "reentrant")
    for _ in range(2):
        y.backward(cotangents[0], retain_graph=True)
    assert_close({name: x.grad for name, x in leaves.items()}, {name: 2 * want[name] for name in leaves}, F32)


@on_both
@each_op
def test_compiled_as_one_graph(device, op):
    call, cotangents = prepare(op, device)
    compiled, counter = compile_counting_graphs(op.run)
    assert_close(evaluate(compiled, call, cotangents), evaluate(op.run, call, cotangents), F32)
    assert counter.frame_count == 1


@on_both
@each_op
@pytest.mark.parametrize("name", ["x", "conv1d_weight"])
def test_an_input_that_changes_before_the_backward_is_noticed(device, op, name):
    call = op.make_call(device)
    call["A"].requires_grad_()
    y = op.run(**call)
    call[name].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_both
@each_op
def test_the_backward_lets_go_of_everything_without_the_collector(device, op):
    call = op.make_call(device)
    call["A"].requires_grad_()
    storage = weakref.ref(call["x"].untyped_storage())
    gc.disable()
    try:
        y = op.run(call.pop("x"), **call)
        assert storage() is not None
        y.sum().backward()
        assert storage() is None
    finally:
        gc.enable()
