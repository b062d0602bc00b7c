"""FlopCounterMode counts each scan as its recurrence, on every path."""

import pytest
import torch
from support import m3
from support.kernel_calls import CASES
from support.meta import meta_as_card, on_meta
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

HEAD = 4 * 64 * 64  # one token, head and rank at the cases' sizes
FORWARD_FLOPS = {
    "forward": 10 * 2 * HEAD,
    "forward_packed": 5 * 2 * 2 * HEAD,
    "prefill": 5 * 2 * HEAD,
    "step": 2 * 2 * HEAD,
    "step_draft": 10 * 2 * 2 * HEAD,
    "layer_with_state": 10 * 3 * 2 * HEAD,
    "layer_prefill": 5 * 3 * HEAD,
    "layer_step": 2 * 3 * HEAD,
    "mamba2": 10 * 2 * HEAD,
    "mamba1": 10 * 4 * 6 * 6,
    "mamba1_update": 2 * 4 * 6 * 4,
    "loss": 10 * 2 * 8 * 9,
}


def count(case, call):
    for x in tree_leaves(call):
        if case.is_differentiable and isinstance(x, torch.Tensor) and x.is_floating_point():
            x.requires_grad_()
    with FlopCounterMode(display=False) as counter:
        y = tree_leaves(case.run(**call))[0]
        if case.is_differentiable:
            y.sum().backward()
    ours = m3._ops.ops.name
    return sum(flops for operator, flops in counter.get_flop_counts()["Global"].items() if ours in str(operator))


@pytest.mark.parametrize("name", FORWARD_FLOPS)
def test_both_paths_count_alike(name):
    case = CASES[name]
    want = FORWARD_FLOPS[name] * (3 if case.is_differentiable else 1)
    assert count(case, case.make_call()) == want
    with meta_as_card(9, 0):
        assert count(case, on_meta(case.make_call())) == want
