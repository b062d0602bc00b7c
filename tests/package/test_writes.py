"""Every call that writes a tensor in place: autograd must see the write, and the tensor's elements must not overlap."""

from types import SimpleNamespace

import pytest
import torch
from support import CPU, HOPPER, PORTABLE, compile_counting_graphs, m3, make_call, named_state, on, tokens, without
from support.compiling import inductor_on_a_card
from support.layer import make_input, make_layer

everywhere = on(CPU, HOPPER, PORTABLE)


def state_of(written):
    return [written[f"state.{name}"] for name in m3.State._fields]


def step(target):
    call = tokens(make_call(target, seqlen=1, state=True), 0)
    written = {**named_state("state", call["initial_state"]), "out": torch.empty_like(call["v"])}
    return written, lambda x: m3.step(**without(call, "initial_state"), state=state_of(x), out=x["out"])


def prefill(target):
    call = make_call(target, seqlen=5, state=True)
    written = named_state("state", call["initial_state"])
    return written, lambda x: m3.prefill(**without(call, "initial_state"), state=state_of(x), path=target.path)


def on_a_layer(run, *shape):
    def writer(target):
        layer = make_layer(target).eval()
        u = make_input(layer, *shape)
        return named_state("state", layer.allocate_inference_cache(2)), lambda x: run(layer, u, state_of(x))

    return writer


def with_cache(offset):
    return lambda layer, u, state: layer(
        u, inference_params=SimpleNamespace(seqlen_offset=offset, key_value_memory_dict={0: state})
    )


def conv_update(target):
    x, weight, state = (torch.randn(shape, device=target.device) for shape in [(2, 8), (8, 4), (2, 8, 4)])
    return {"conv_state": state}, lambda written: m3.causal_conv1d_update(x, written["conv_state"], weight)


def conv_final_states(target):
    x, weight, state = (torch.randn(shape, device=target.device) for shape in [(2, 8, 5), (8, 4), (2, 8, 3)])
    written = {"final_states_out": state}
    return written, lambda written: m3.causal_conv1d_fn(x, weight, return_final_states=True, **written)


def selective_update(target):
    x, A, B, state = (torch.rand(shape, device=target.device) for shape in [(2, 8), (8, 4), (2, 4), (2, 8, 4)])
    return {"state": state}, lambda written: m3.selective_state_update(written["state"], x, x, -A, B, B)


WRITERS = {
    "step": step,
    "prefill": prefill,
    "layer_step": on_a_layer(lambda layer, u, state: layer.step(u, *state), 2),
    "layer_prefill": on_a_layer(lambda layer, u, state: layer.prefill(u, state), 2, 5),
    "layer_first_call": on_a_layer(with_cache(0), 2, 5),
    "layer_later_call": on_a_layer(with_cache(5), 2, 1),
    "conv_update": conv_update,
    "conv_final_states": conv_final_states,
    "selective_update": selective_update,
}
each_writer = pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS.keys())


@everywhere
@each_writer
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autograd_notices_an_overwritten_tensor(target, writer, mode):
    written, run = writer(target)
    scale = torch.ones((), device=target.device, requires_grad=True)
    for _ in range(2):  # a repeated step takes another way
        products = [(scale * x).sum() for x in written.values()]
        with mode():
            run(written)
        for product in products:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.backward()


@everywhere
@pytest.mark.parametrize("backend", [None, "eager", inductor_on_a_card])
def test_a_step_between_the_forward_and_the_backward(target, backend):
    call = make_call(target, seqlen=3, state=True)
    y = target.forward(**{**call, "q": call["q"].detach().requires_grad_()})
    run = m3.step if backend is None else compile_counting_graphs(m3.step, backend)[0]
    run(**without(call, "initial_state"), state=call["initial_state"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def forked(x):
    return x[:1].expand(x.shape)


def shingled(x):
    return x.as_strided(x.shape, (x.stride(0) - 1, *x.stride()[1:]))


@everywhere
@each_writer
@pytest.mark.parametrize("overlap", [forked, shingled])
def test_rows_that_overlap_are_refused(target, writer, overlap):
    written, run = writer(target)
    run(written)  # a step now knows these shapes
    before = {name: x.clone() for name, x in written.items()}
    for name, x in written.items():
        with pytest.raises(ValueError, match=f"{name.rpartition('.')[2]}: expected memory of its own"):
            run({**written, name: overlap(x)})
    assert all(torch.equal(written[name], x) for name, x in before.items())


@everywhere
@each_writer
def test_interleaved_rows_are_accepted(target, writer):
    written, run = writer(target)
    spaced = {name: torch.stack([x, x], -1).movedim(0, -1).contiguous().movedim(-1, 0) for name, x in written.items()}
    spaced = {name: x[..., 1] for name, x in spaced.items()}
    run(written)
    run(spaced)
    torch.testing.assert_close(spaced, written, rtol=1e-2, atol=1e-3)


@everywhere
@each_writer
def test_forward_mode_is_refused_or_passed_on(target, writer):
    written, run = writer(target)
    name, x = next(iter(written.items()))
    with torch.autograd.forward_ad.dual_level():
        dual = {**written, name: torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))}
        if writer in (conv_final_states, WRITERS["layer_first_call"]):  # they only copy into the tensor
            run(dual)
            assert not torch.autograd.forward_ad.unpack_dual(dual[name]).tangent.any()
        else:
            with pytest.raises(RuntimeError, match=r"mamba3: .* forward-mode"):
                run(dual)


@on(CPU, HOPPER)
@pytest.mark.parametrize("seqlen", [1, 3])
def test_a_continued_call_that_needs_a_gradient_warns(target, seqlen, recwarn):
    layer = make_layer(target)
    u, cache = make_input(layer, 2, seqlen).requires_grad_(), layer.allocate_inference_cache(2)
    with pytest.warns(UserWarning, match="inference_params past offset 0 .* no gradient"):
        with_cache(4)(layer, u, cache)
    recwarn.clear()
    with_cache(0)(layer, u, cache)
    with_cache(4)(layer, u.detach(), cache)
    with torch.no_grad():
        with_cache(4)(layer, u, cache)
    with_cache(4)(layer.eval(), u, cache)
    assert not [str(caught.message) for caught in recwarn if "mamba3" in str(caught.message)]
