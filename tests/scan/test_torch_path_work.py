"""What the torch path's work and memory depend on, counted in the bytes that it allocates."""

import pytest
import torch
from support import CPU, assert_close, assert_equal, exact, m3, make_call, outputs, without
from support.layer import make_input, make_layer
from torch.profiler import ProfilerActivity, profile


def allocated_bytes(run):
    """Each allocation in order, and each release as a negative number."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace, torch.no_grad():
        run()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])


def total_bytes(run):
    return allocated_bytes(run).clamp_min(0).sum()


def with_empty_sequences(call, count):
    return {**call, "cu_seqlens": torch.cat([call["cu_seqlens"], call["cu_seqlens"][-1].expand(count)])}


def test_empty_sequences_change_neither_the_bits_nor_the_work():
    call = make_call(CPU, lengths=(300, 212))
    padded = with_empty_sequences(call, 1000)
    assert torch.equal(CPU.forward(**padded), CPU.forward(**call))
    assert total_bytes(lambda: CPU.forward(**padded)) < 1.1 * total_bytes(lambda: CPU.forward(**call))


def test_padding_slots_cost_a_prefill_no_work():
    call = make_call(CPU, lengths=(300, 212), state=True)
    pools = [m3.State(*[part.clone() for part in call["initial_state"]]) for _ in range(2)]
    call, slots = without(call, "initial_state"), torch.tensor([1, 0, *[-1] * 1000])
    alone = total_bytes(lambda: m3.prefill(**call, state=pools[0], slots=slots[:2]))
    assert (
        total_bytes(lambda: m3.prefill(**with_empty_sequences(call, 1000), state=pools[1], slots=slots)) < 1.1 * alone
    )
    assert_equal(*[pool._asdict() for pool in pools])


def test_seq_idx_costs_what_cu_seqlens_does():
    layer, bounds = make_layer(CPU), torch.tensor([0, 100, 256])
    u, seq_idx = make_input(layer, 1, 256), (torch.arange(256) >= 100).int()[None]
    assert total_bytes(lambda: layer(u, seq_idx=seq_idx)) < 1.1 * total_bytes(lambda: layer(u, cu_seqlens=bounds))


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(m3._scan.chunked, "_GROUP_ELEMENTS_ON_CPU", 2**15 + 2**14)


def test_working_memory_does_not_grow_with_the_length(small_groups):
    def working_bytes(seqlen):
        call = make_call(CPU, batch=1, seqlen=seqlen)
        return allocated_bytes(lambda: CPU.forward(**call)).cumsum(0).max() - call["v"].nbytes

    assert working_bytes(4096) < 1.2 * working_bytes(512)


@pytest.mark.parametrize("state", [False, True])
def test_the_state_passes_from_group_to_group(small_groups, state):
    call = make_call(CPU, lengths=(130, 0, 1, 160, 9), state=state, decay=0.05, chunk_size=16, nheads=64)
    assert_close(outputs(CPU.forward, call), outputs(exact, call), CPU.dtype)
