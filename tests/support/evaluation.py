"""A call's outputs and gradients, as flat dictionaries: {"y": ..., "state.ssm": ...}."""

import torch

from .calls import map_tensors, named_state, tensors_of, with_tensors, without
from .package import m3

# The reference launches a dozen kernels per token. Beyond this, the torch path in float64 stands in for it.
MAX_REFERENCE_TOKENS = 300


def exact(**call):
    """`forward` in float64."""
    call = map_tensors(torch.Tensor.double, call)
    if call["v"].shape[1] <= MAX_REFERENCE_TOKENS:
        return m3.reference(**without(call, "chunk_size"))
    return m3.forward(**call, path="torch")


def outputs(forward, call, return_state=True):
    if not return_state:
        return {"y": forward(**call)}
    y, state = forward(**call, return_state=True)
    return {"y": y, **named_state("state", state)}


def random_cotangents(target, call, return_state=True):
    """A gradient for each output."""
    with torch.no_grad():
        results = outputs(target.forward, call, return_state)
    return {name: torch.randn(x.shape, dtype=x.dtype, device=x.device) for name, x in results.items()}


def gradients(forward, call, cotangents, wanted=None):
    """By autograd. An input that the outputs do not depend on gets zeros."""
    leaves = {name: x.detach().requires_grad_() for name, x in tensors_of(call).items() if not wanted or name in wanted}
    results = outputs(forward, with_tensors(call, leaves), return_state=set(cotangents) != {"y"})
    used = [name for name in cotangents if results[name].requires_grad]
    if not used:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    seeds = [cotangents[name].to(results[name].dtype) for name in used]
    found = torch.autograd.grad([results[name] for name in used], list(leaves.values()), seeds, materialize_grads=True)
    return dict(zip(leaves, found))


def exact_gradients(call, cotangents, wanted=None):
    return gradients(exact, map_tensors(torch.Tensor.double, call), cotangents, wanted)


def explicit_gradients(backward, call, cotangents):
    dstate = tuple(cotangents.get(f"state.{name}") for name in m3.State._fields) if len(cotangents) > 1 else None
    return tensors_of(backward(cotangents["y"], **call, dstate=dstate)._asdict())
