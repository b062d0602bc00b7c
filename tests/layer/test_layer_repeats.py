"""A forward that repeats is checked once, and anything that its checks read makes it a new one."""

from unittest import mock

import pytest
import torch
from support import CPU, m3
from support.layer import make_input, make_layer
from torch import nn


def test_layers_of_one_shape_share_their_checks():
    layers = [make_layer(CPU, nheads=7) for _ in range(2)]
    m3._layer.mixing._checked.clear()
    with mock.patch.object(m3._layer.mixing, "check_mixer", wraps=m3._layer.mixing.check_mixer) as check:
        u = make_input(layers[0], 1, 5)
        first, other, again = layers[0](u), layers[1](u), layers[0](u)
        assert check.call_count == 1
        assert layers[0](u[:, :4]).shape[1] == 4 and check.call_count == 2
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("name", "value"),
    [("D", nn.Parameter(torch.ones(3))), ("D", nn.Parameter(torch.ones(8, device="meta"))), ("path", "hopper")],
)
def test_a_layer_that_has_changed_is_checked_again(name, value):
    layer = make_layer(CPU)
    u = make_input(layer, 1, 5)
    layer(u)
    setattr(layer, name, value)
    with pytest.raises(ValueError, match=name):
        layer(u)
