"""The Python of the kernel paths, without a card: wrappers, fakes and autograd formulas on meta tensors.

Meta tensors have no values, so everything else about a result is compared with the torch path's on the CPU.
"""

import pytest
import torch
import torch.distributed as dist
from support import compile_counting_graphs, kernel_calls
from support.kernel_calls import CASES
from support.meta import NAMESPACE, REPEATS, OurOperators, meta_as_card, on_meta
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

each_case = pytest.mark.parametrize("name", CASES)
each_differentiable_case = pytest.mark.parametrize("name", [name for name in CASES if CASES[name].is_differentiable])


@pytest.fixture
def hopper():
    with meta_as_card(9, 0) as repeats:
        yield repeats


@pytest.fixture
def case(name, monkeypatch):
    """Across ranks, this process is the middle one of three that all hold the same tokens."""

    def all_gather(messages, message, group=None):
        for received in messages:
            received.copy_(message)

    if name == "context_parallel":
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_rank", lambda group=None: 1)
        monkeypatch.setattr(dist, "get_world_size", lambda group=None: 3)
        monkeypatch.setattr(dist, "all_gather", all_gather)
    return CASES[name]


def tensors_in(tree):
    found = {}
    for keys, x in tree_flatten_with_path(tree)[0]:
        if isinstance(x, nn.Module):
            found.update(x.named_parameters())
        elif isinstance(x, torch.Tensor):
            found[keystr(keys)] = x
    return found


def make_trainable(call, names=None):
    floats = {name: x for name, x in tensors_in(call).items() if x.is_floating_point()}
    for name, x in floats.items():
        x.requires_grad_(names is None or name in names)
    return {name: x for name, x in floats.items() if x.requires_grad}


def layout(x):
    """The stride of an axis of one element means nothing, nor do those of an empty tensor."""
    return x.dtype, tuple(x.shape), [step for step, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def gradients_from(outputs, leaves, **settings):
    outputs = [x for x in outputs if x.requires_grad]
    seeds = [torch.ones_like(x) for x in outputs]
    return dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True, **settings)))


def observe(case, call, run=None):
    """The layout of each result, which inputs were written, and which get a gradient."""
    leaves = make_trainable(call) if case.is_differentiable else {}
    versions = {name: x._version for name, x in tensors_in(call).items()}
    results = tensors_in((run or case.run)(**call))
    assert results
    seen = {f"result{name}": layout(x) for name, x in results.items()}
    seen["written"] = [name for name, x in tensors_in(call).items() if x._version != versions[name]]
    if leaves:
        seen["gradients"] = [name for name, x in gradients_from(results.values(), leaves).items() if x is not None]
    return seen


@each_case
@pytest.mark.parametrize("capability", [(9, 0), (8, 0)], ids=["sm_90", "sm_80"])
def test_a_card_runs_its_operators_and_answers_as_the_torch_path(name, case, capability):
    call = case.make_call()
    want = observe(case, call)
    with meta_as_card(*capability):
        assert observe(case, on_meta(call)) == want
        # Under a dispatch mode, a call takes none of the shortcuts of eager code.
        with OurOperators() as operators:
            assert observe(case, on_meta(call)) == want
    assert {operator for operator, _ in operators.calls} == set(case.operators.split())
    path = "hopper" if capability == (9, 0) and name != "forward_float32" else "portable"
    assert all(arguments["path"] == path for _, arguments in operators.calls if "path" in arguments)


def test_the_cases_reach_every_operator_that_has_a_kernel():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    ours = {name for namespace, _, name in names if namespace == NAMESPACE}
    with_kernels = {name for name in ours if not name.startswith("torch_")} - {
        "plan",
        "plan_checkpoints",
        "has_cuda_kernels",
    }
    with_kernels.remove("cross_entropy_rows")  # only the inside of linear_cross_entropy calls it
    with_kernels.remove("matvec")  # it stands in for a module's call, so never under a dispatch mode
    assert with_kernels == {*REPEATS, *(operator for case in CASES.values() for operator in case.operators.split())}


@each_differentiable_case
def test_each_gradient_when_it_alone_is_wanted(case, hopper):
    call = on_meta(case.make_call())
    for wanted in make_trainable(call):
        leaves = make_trainable(call, [wanted])
        assert gradients_from(tensors_in(case.run(**call)).values(), leaves)[wanted] is not None, wanted


@each_differentiable_case
def test_a_result_can_be_changed_in_place(case, hopper):
    for call in (case.make_call(), on_meta(case.make_call())):
        make_trainable(call)
        for x in tensors_in(case.run(**call)).values():
            if x.requires_grad:
                assert x.add_(1).grad_fn is not None


@each_differentiable_case
def test_gradients_from_each_result_alone(case, hopper):
    """A kernel path may give zeros where the torch path gives nothing, but must not lose a gradient."""

    def reached(call):
        leaves = make_trainable(call)
        return {
            (result, name)
            for result, x in tensors_in(case.run(**call)).items()
            if x.requires_grad
            for name, gradient in gradients_from([x], leaves, retain_graph=True).items()
            if gradient is not None and (gradient.is_meta or gradient.any())
        }

    call = case.make_call()
    assert reached(on_meta(call)) >= reached(call) != set()


@pytest.mark.parametrize(
    "name", ["forward", "layer", "mamba1", "mamba2", "conv", "norm_gate", "mix_streams", "swiglu", "loss"]
)
def test_a_second_derivative_is_refused(case, hopper):
    call = on_meta(case.make_call())
    leaves = make_trainable(call)
    first = gradients_from(tensors_in(case.run(**call)).values(), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match=r"^mamba3: .* no second derivative") as caught:
        gradients_from(first.values(), leaves)
    assert "_backward" not in str(caught.value)  # users know no operator by name


@pytest.mark.parametrize("name", [name for name in CASES if name != "context_parallel"])
def test_one_compiled_graph_serves_two_lengths(case, hopper, monkeypatch):
    short = on_meta(case.make_call())
    monkeypatch.setattr(kernel_calls, "SEQLEN", 11)
    long = on_meta(case.make_call())
    for x, longer in zip(tensors_in(short).values(), tensors_in(long).values()):
        for axis in range(x.dim()):
            if x.shape[axis] != longer.shape[axis]:
                torch._dynamo.mark_dynamic(x, axis)
    compiled, counter = compile_counting_graphs(case.run)
    for call in (short, long):
        assert observe(case, call, compiled) == observe(case, call)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("step", "repeat_step"),
        ("step_draft", "repeat_step"),
        ("step_ring", "repeat_step"),
        ("layer_step", "repeat_layer_step"),
    ],
)
def test_a_repeated_step_answers_as_the_first(case, operator, hopper):
    repeat = hopper[operator]
    call = on_meta(case.make_call())
    with OurOperators() as operators:
        first = observe(case, call)
    assert observe(case, call) == first

    repeat.reset_mock()
    repeat.return_value = True
    assert observe(case, call) == first
    repeat.assert_called_once()
    ((_, checked),) = operators.calls
    assert described(repeat.call_args.args) == described(checked.values())


def described(arguments):
    flat = tree_flatten_with_path(list(arguments))[0]
    return [(keys, layout(x) if isinstance(x, torch.Tensor) else x) for keys, x in flat]
