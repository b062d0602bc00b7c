"""What the tests of torch.compile share."""

import torch

from .calls import TOKEN_AXIS


def compile_counting_graphs(function):
    from torch._dynamo.testing import CompileCounterWithBackend  # slow to import, and few tests need it

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True), counter


def with_dynamic_length(call):
    for name in TOKEN_AXIS.keys() & call.keys():
        torch._dynamo.mark_dynamic(call[name], TOKEN_AXIS[name])
    if "cu_seqlens" in call:
        torch._dynamo.mark_dynamic(call["cu_seqlens"], 0)
    return call
