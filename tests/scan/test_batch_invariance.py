"""With `batch_invariant`, a sequence's bits do not depend on what else is in the call."""

import functools

import torch
from support import (
    CPU,
    CUDA_TORCH,
    FRAGMENTS,
    HOPPER,
    KERNELS,
    TOKEN_AXIS,
    assert_close,
    assert_equal,
    cases,
    compile_counting_graphs,
    exact,
    explicit_gradients,
    gradients,
    m3,
    make_call,
    on,
    outputs,
    random_cotangents,
    tensors_of,
    tokens,
    with_tensors,
    without,
)

# Alone, the kernels would cut the first of these into segments, and the torch path would shorten the others' chunks.
LENGTHS = {"cuda": (2048, 5, 0, 333, 1, 5000), "cpu": (300, 5, 0, 70, 1)}
SPECS = [{"nheads": 16}, {"rank": 4, "nheads": 16}, {"rank": 4, "nheads": 3, "state": True, "norm": True}]
each_call = cases.parametrize(
    *[(target, SPECS) for target in (CPU, CUDA_TORCH, *KERNELS)],
    *[(target, [{"headdim": 128, "ngroups": 2, "per_head_angles": True}]) for target in (HOPPER, FRAGMENTS)],
)


def lengths_for(target):
    return LENGTHS["cpu" if target.path == "torch" else "cuda"]


def sequence_of(named, bounds, index):
    """One sequence of a packed call or of its results, as a batch of one."""
    states = {name: x[index : index + 1] for name, x in tensors_of(named).items() if "state." in name}
    return tokens(with_tensors(without(named, "cu_seqlens"), states), slice(*bounds[index : index + 2].tolist()))


@each_call
def test_alone_in_a_batch_and_in_a_pack(target, spec):
    call = make_call(target, lengths=lengths_for(target), **spec, batch_invariant=True)
    bounds, packed = call["cu_seqlens"], outputs(target.forward, call)
    for index in range(len(bounds) - 1):
        alone, want = sequence_of(call, bounds, index), sequence_of(packed, bounds, index)
        assert_equal(outputs(target.forward, alone), want)
        if index in (0, 3):
            rows = {name: x for name, x in tensors_of(alone).items() if name in TOKEN_AXIS or "state." in name}
            batch = with_tensors(alone, {name: torch.cat([x.flip(-1)] * 8 + [x]) for name, x in rows.items()})
            assert_equal({name: x[8:] for name, x in outputs(target.forward, batch).items()}, want)


@on(CPU, HOPPER, FRAGMENTS)
def test_without_it_the_bits_do_differ(target):
    call = make_call(target, lengths=lengths_for(target), **SPECS[0])
    bounds, packed = call["cu_seqlens"], target.forward(**call)
    alone = [target.forward(**sequence_of(call, bounds, index)) for index in range(len(bounds) - 1)]
    assert not torch.equal(torch.cat(alone, 1), packed)


@each_call
def test_prefill_has_the_bits_of_forward(target, spec):
    call = make_call(target, lengths=lengths_for(target), **{**spec, "state": True}, batch_invariant=True)
    want = outputs(target.forward, sequence_of(call, call["cu_seqlens"], 0))
    pool = m3.State(*[part.flip(0) for part in call["initial_state"]])
    slots = torch.arange(len(pool.ssm), device=target.device).flip(0)
    y = m3.prefill(**without(call, "initial_state"), state=pool, slots=slots, path=target.path)
    got = {"y": y[:, : want["y"].shape[1]], **{f"state.{name}": x[-1:] for name, x in pool._asdict().items()}}
    assert_equal(got, want)


@on(CPU, *KERNELS)
def test_it_is_as_accurate_and_differentiable(target):
    call = make_call(target, lengths=(200, 0, 70), rank=2, state=True)
    forward = functools.partial(target.forward, batch_invariant=True)
    cotangents = random_cotangents(target, call)
    want = explicit_gradients(functools.partial(target.backward, batch_invariant=True), call, cotangents)
    assert_equal(gradients(forward, call, cotangents), want)
    assert_close(outputs(forward, call), outputs(exact, call), target.dtype)


@on(CPU, HOPPER)
def test_compiled_code_keeps_it(target):
    call = make_call(target, lengths=lengths_for(target), **SPECS[0], batch_invariant=True)
    compiled, _ = compile_counting_graphs(m3.forward)
    assert_equal(outputs(compiled, call), outputs(target.forward, call))
