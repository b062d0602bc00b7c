"""What the tests of torch.compile share."""

import torch

from .calls import TOKEN_AXIS


def inductor_on_a_card(graph, inputs):
    """Inductor's code for the CPU takes a C++ compiler many seconds, and is not what users of the kernels run."""
    is_on_card = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
    return torch._dynamo.lookup_backend("inductor" if is_on_card else "aot_eager")(graph, inputs)


def compile_counting_graphs(function, backend=inductor_on_a_card):
    from torch._dynamo.testing import CompileCounterWithBackend  # slow to import, and few tests need it

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


def with_dynamic_length(call):
    for name in TOKEN_AXIS.keys() & call.keys():
        torch._dynamo.mark_dynamic(call[name], TOKEN_AXIS[name])
    if "cu_seqlens" in call:
        torch._dynamo.mark_dynamic(call["cu_seqlens"], 0)
    return call
