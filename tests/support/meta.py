"""The meta device as a stand-in for a card: the kernel paths' Python runs, and each operator's fake answers for it."""

import contextlib
import copy
import sys
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .package import m3

NAMESPACE = m3._ops.add_op_namespace_prefix("").removesuffix("::")
# Only eager calls reach these, so they have no fakes. Each says whether it has launched its kernel.
REPEATS = ("repeat_step", "repeat_layer_step")


def _forget_answers():
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{m3.__name__}."):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
    m3._scan.decode._launches.clear()
    m3._layer.mixing._checked.clear()


@contextlib.contextmanager
def meta_as_card(major, minor):
    """Yields a mock for each of `REPEATS`, which finds every call new until its `return_value` is changed."""
    devices = m3._core.device
    real_card_of, repeats = devices.card_of, {name: mock.Mock(return_value=False) for name in REPEATS}

    def card_of(device):
        return devices.Card(major, minor, 132) if str(device) == "meta" else real_card_of(device)

    with mock.patch.object(devices, "card_of", card_of), torch.library._scoped_library(NAMESPACE, "IMPL") as library:
        for name, repeat in repeats.items():
            library.impl(name, repeat, "Meta")
        _forget_answers()
        try:
            yield repeats
        finally:
            _forget_answers()


def on_meta(call):
    """The same shapes, dtypes and strides, without values."""

    def moved(x):
        if isinstance(x, nn.Module):
            return copy.deepcopy(x).to("meta")
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return tree_map_only((torch.Tensor, nn.Module), moved, call)


class OurOperators(TorchDispatchMode):
    """Keeps the name and the arguments of each call of one of the package's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == NAMESPACE:
            names = [argument.name for argument in operator._schema.arguments]
            self.calls.append((operator._opname, dict(zip(names, args))))
        return operator(*args, **(kwargs or {}))
