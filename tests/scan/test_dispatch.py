import itertools

import pytest
import torch
from support import (
    CPU,
    CUDA_TORCH,
    HOPPER,
    KERNELS,
    PANELS,
    PORTABLE_FLOAT32,
    assert_equal,
    m3,
    make_call,
    on,
    outputs,
    peak_bytes,
    plan_for,
)

RELEASED = {
    "batch": 4,
    "seqlen": 4096,
    "nheads": 64,
    "headdim": 64,
    "d_state": 128,
    "num_angles": 32,
    "dtype": torch.bfloat16,
}
H100_SHARED_BYTES = 227 * 1024


def plan(op="forward", capability=(9, 0), **changes):
    return m3.dispatch(op, **{**RELEASED, **changes}, capability=capability)


def test_the_public_names():
    functions = {"forward", "backward", "step", "prefill", "allocate_state", "dispatch", "cumulative_angles"}
    assert functions | {"reference", "State", "Gradients", "Plan"} <= set(m3.__all__)
    assert all(hasattr(m3, name) for name in m3.__all__)


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("mimo_rank", "tokens"), list(enumerate([64, 32, 16, 16, 8, 8, 8, 8], 1)))
def test_hopper_serves_its_shapes(op, dtype, mimo_rank, tokens):
    for d_state, headdim in itertools.product([2, 18, 64, 72, 128], [1, 33, 64, 128]):
        found = plan(op, dtype=dtype, mimo_rank=mimo_rank, d_state=d_state, headdim=headdim, num_angles=1)
        assert (found.path, found.chunk_size) == ("hopper", tokens)
        assert 0 < found.shared_bytes <= H100_SHARED_BYTES


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"dtype": torch.float32}, "bfloat16"),
        ({"headdim": 129}, "129"),
        ({"d_state": 256}, "256"),
        ({"capability": (8, 9)}, "8.9"),
    ],
    ids=str,
)
def test_why_hopper_cannot_serve(change, word):
    assert plan(**change).path == "portable"
    assert word in plan(**change).reason
    with pytest.raises(ValueError, match=word):
        plan(**change, path="hopper")


def test_the_reason_names_every_change_that_hopper_needs():
    reason = plan(capability=(12, 0), dtype=torch.float32, headdim=136, d_state=130).reason
    assert all(word in reason for word in ("12.0", "bfloat16", "136", "130"))


@pytest.mark.parametrize(("change", "word"), [({"dtype": torch.float64}, "float32"), ({"capability": (7, 5)}, "7.5")])
def test_why_no_kernel_can_serve(change, word):
    found = plan(**change)
    assert (found.path, word in found.reason) == ("torch", True)
    with pytest.raises(ValueError, match=word):
        plan(**change, path="portable")


# The most shared memory that a block may have.
SHARED_KB = {(8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99, (13, 0): 99}


@pytest.mark.parametrize("capability", SHARED_KB, ids=str)
def test_every_legal_shape_has_a_kernel_that_fits(capability):
    """Each size takes every legal value, against the other's extremes and the edges of a tile."""
    sizes = [(headdim, d_state) for headdim in range(1, 257) for d_state in (2, 128, 256)]
    sizes += [(headdim, d_state) for d_state in range(2, 257, 2) for headdim in (1, 64, 65, 256)]
    planner, dtypes = m3._ops.ops.plan, ["torch.bfloat16", "torch.float16", "torch.float32"]
    for (headdim, d_state), rank, op in itertools.product(sizes, range(1, 9), ["forward", "backward", "step"]):
        for dtype in dtypes if rank in (1, 8) else dtypes[2:]:
            shape = (2, 16, None, 2, 1, headdim, d_state, d_state // 2, rank, dtype)
            path, tokens, _, shared_bytes, _, _ = planner(op, *shape, *capability, 132, None)
            limit = SHARED_KB[capability] if path == "hopper" or op == "step" else 99
            assert path != "torch" and tokens * rank <= 64 and 0 < shared_bytes <= limit * 1024, (op, shape)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_one_step_kernel_serves_every_card(capability):
    largest = {"seqlen": 16, "headdim": 256, "d_state": 256, "num_angles": 128, "mimo_rank": 8}
    found = plan("step", capability, **largest, dtype=torch.float32)
    assert found.path == "portable"
    assert 0 < found.shared_bytes <= 99 * 1024


def test_a_step_answers_to_hopper_on_that_card():
    assert plan("step", seqlen=1, path="hopper").path == "portable"
    with pytest.raises(ValueError, match=r"hopper.*8\.9"):
        plan("step", (8, 9), seqlen=1, path="hopper")


@pytest.mark.parametrize(("change", "word"), [({"dtype": torch.float64}, "float32"), ({"capability": (7, 5)}, "7.5")])
def test_why_the_step_kernel_cannot_serve(change, word):
    found = plan("step", seqlen=1, **change)
    assert (found.path, word in found.reason) == ("torch", True)
    with pytest.raises(ValueError, match=word):
        plan("step", seqlen=1, **change, path="portable")


@pytest.mark.parametrize("op", ["forward", "backward", "step"])
def test_the_cpu_takes_the_torch_path(op):
    assert m3.dispatch(op, **{**RELEASED, "seqlen": 1}, device="cpu").path == "torch"


@pytest.mark.parametrize("path", ["hopper", "portable"])
def test_sequences_are_split_only_to_fill_the_card(path):
    assert plan(path=path).segments == 1
    assert plan(batch=1, seqlen=32_768, nheads=32, path=path).segments > 1
    assert plan(batch=1, seqlen=16_384, nheads=32, sequences=10, path=path).segments > 1
    assert plan(batch=6, nheads=48, path=path).segments > 1  # a last wave that would be almost empty


def test_a_head_too_many_is_split_alone():
    fitting, one_more = (plan(batch=2, nheads=nheads) for nheads in (66, 67))
    assert fitting.segments == 1 and one_more.segments > 1
    one_cut_of_every_head = 2 * 67 * 64 * 128 * 4
    assert one_more.workspace_bytes - fitting.workspace_bytes < one_cut_of_every_head


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("path", ["hopper", "portable"])
def test_workspace_grows_no_faster_than_the_length(op, path):
    short, long = (
        plan(op, batch=1, seqlen=seqlen, nheads=32, path=path).workspace_bytes for seqlen in (32_768, 327_680)
    )
    assert long <= 10 * short


@pytest.mark.parametrize(("op", "most_bytes"), [("forward", 1), ("backward", 10.5 * 1024)])
def test_what_one_more_packed_sequence_reserves_for_a_head(op, most_bytes):
    few, many = (plan(op, batch=1, seqlen=16_384, nheads=32, sequences=count).workspace_bytes for count in (8, 1008))
    assert many - few <= 1000 * 32 * most_bytes


@pytest.mark.parametrize(
    ("name", "value"),
    [("op", "decode"), ("headdim", 257), ("d_state", 127), ("mimo_rank", 9), ("num_angles", 65), ("path", "fast")],
)
def test_mistakes(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        plan(**{name: value})


@on(CPU, CUDA_TORCH._replace(dtype=torch.float64), HOPPER, PANELS, PORTABLE_FLOAT32)
def test_a_call_takes_the_path_that_dispatch_names(target):
    call = make_call(target)
    named = plan_for("forward", target._replace(path=None), call).path
    assert named == target.path
    assert_equal(outputs(m3.forward, call), outputs(m3.forward, {**call, "path": named}))


@on(*KERNELS)
def test_the_planned_workspace_is_what_a_call_allocates(target):
    call = make_call(target, batch=1, seqlen=16_384, nheads=8)
    measured = peak_bytes(lambda: target.forward(**call)) - call["v"].nbytes
    # The allocator rounds each of the two blocks up by as much as a mebibyte.
    assert measured == pytest.approx(plan_for("forward", target, call).workspace_bytes, abs=2**21)
