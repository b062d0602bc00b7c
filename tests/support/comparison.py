"""The one error measure, and the assertions that use it."""

import math

import torch

from .bounds import is_within, precision_of


def errors(pairs):
    """Relative L2 errors. Infinite if a `got` is not finite, or is not zero where its `want` is zero throughout."""
    norms = []
    for got, want in pairs:
        assert got.shape == want.shape
        got, want = got.detach().double(), want.detach().double()
        norms += [(got - want).norm(), want.norm()]
    # One transfer: where parallel workers share a card, each wait for it is long.
    values = torch.stack(norms).tolist() if norms else []
    return [
        0.0 if distance == 0 else distance / size if math.isfinite(distance) and size > 0 else math.inf
        for distance, size in zip(values[::2], values[1::2])
    ]


def error(got, want):
    return errors([(got, want)])[0]


def misses(got, want, dtype):
    """The errors of those outputs or gradients, told apart by name, that miss the accuracy promised for `dtype`."""
    assert got.keys() == want.keys()
    is_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    pairs = {name: (x, want[name]) for name, x in got.items()}
    if (x := got.get("state.angle")) is not None:
        assert ((x >= 0) & (x.double() < 2 * math.pi)).all(), "the phase is not wrapped to [0, 2 pi)"
        pairs["state.angle"] = [torch.stack([t.double().cos(), t.double().sin()]) for t in pairs["state.angle"]]

    def is_accurate(name, found):
        is_output = name == "y" or name.startswith("state.")
        kind = "output" if is_output else "angle_gradient" if name == "angles" else "gradient"
        return is_within(found, "op", "tf32" if is_tf32 else precision_of(got[name], dtype), kind, got[name].device)

    return {name: found for name, found in zip(pairs, errors(pairs.values())) if not is_accurate(name, found)}


def assert_close(got, want, dtype):
    missed = misses(got, want, dtype)
    assert not missed, f"past the bounds for {dtype}: {missed}"


def assert_equal(got, want):
    assert got.keys() == want.keys()
    different = [name for name in got if got[name].dtype != want[name].dtype or not torch.equal(got[name], want[name])]
    assert not different, f"not bitwise equal: {different}"
