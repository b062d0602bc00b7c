"""A mistake raises before anything runs, and the message names the argument, what was expected and what came."""

import contextlib

import pytest
import torch
from support import CPU, assert_equal, m3, make_call, named_state, tensors_of, tokens, with_tensors, without

SIZES = {"batch": 2, "seqlen": 5, "nheads": 4, "ngroups": 2, "rank": 3, "state": True, "norm": True}
TENSOR_NAMES = list(tensors_of(make_call(CPU, **SIZES)))


@contextlib.contextmanager
def refused(kind, *phrases):
    with pytest.raises(kind) as caught:
        yield
    assert all(phrase in str(caught.value) for phrase in phrases), str(caught.value)


def run(op, call, **extra):
    """Give any op the same arguments, and see that a failed one leaves the state as it was."""
    if op == "forward":
        return m3.forward(**call, **extra)
    if op == "backward":
        return m3.backward(torch.zeros(2, 5, 4, 8), **call, **extra)
    parts = named_state("state", call["initial_state"])
    parts = {name: x for name, x in parts.items() if isinstance(x, torch.Tensor) and not x.is_meta}
    before = {name: x.clone() for name, x in parts.items()}
    try:
        return getattr(m3, op)(**without(call, "initial_state"), state=call["initial_state"], **extra)
    except (TypeError, ValueError):
        assert_equal(parts, before)
        raise


every_op = pytest.mark.parametrize("op", ["forward", "backward", "step", "prefill"])


@pytest.fixture
def call():
    return make_call(CPU, **SIZES)


@every_op
@pytest.mark.parametrize("name", TENSOR_NAMES)
def test_every_tensor_is_checked(op, name, call):
    x, label = tensors_of(call)[name], name.removeprefix("initial_") + ": expected"
    with refused(ValueError, label, str((1, 1, *x.shape))):
        run(op, with_tensors(call, {name: x[None, None]}))
    with refused(TypeError, label, "torch.float32", "torch.int32"):
        run(op, with_tensors(call, {name: x.int()}))
    with refused(TypeError, label, "tensor", "list"):
        run(op, with_tensors(call, {name: x.tolist()}))
    if name != "q":
        with refused(ValueError, label, "cpu", "meta"):
            run(op, with_tensors(call, {name: x.to("meta")}))
        with refused(TypeError, label, "torch.float32", "torch.float64"):
            run(op, with_tensors(call, {name: x.double()}))


@pytest.mark.parametrize("name", [name for name in TENSOR_NAMES if name not in ("q", "v")])
def test_every_axis_is_checked(name, call):
    x = tensors_of(call)[name]
    for axis in range(x.dim() - (name == "angles")):
        wrong = x.narrow(axis, 0, 1)
        with refused(ValueError, f"{name}: expected shape", str(tuple(x.shape)), f"got {tuple(wrong.shape)}"):
            m3.forward(**with_tensors(call, {name: wrong}))


@pytest.mark.parametrize(
    ("spec", "phrases"),
    [
        ({"d_state": 15}, ("q:", "even", "15")),
        ({"d_state": 258}, ("q:", "256", "258")),
        ({"headdim": 257}, ("v:", "256", "257")),
        ({"rank": 9}, ("q:", "8", "9")),
        ({"ngroups": 3}, ("q:", "4 heads", "3")),
        ({"ngroups": 0}, ("q:", "4 heads", "0")),
        ({"nheads": 0}, ("v:", "one head")),
        ({"num_angles": 9}, ("angles:", "8", "9")),
    ],
    ids=str,
)
def test_sizes_past_the_limits(spec, phrases):
    with refused(ValueError, *phrases):
        m3.forward(**make_call(CPU, **spec))


@every_op
@pytest.mark.parametrize(
    ("setting", "phrases"),
    [
        ({"rotary": "neox"}, ("rotary:", "interleaved", "neox")),
        ({"norm_eps": -1.0}, ("norm_eps:", "at least 0", "-1.0")),
        ({"norm_eps": None}, ("norm_eps:", "number", "None")),
        ({"chunk_size": 0}, ("chunk_size:", "positive", "0")),
        ({"chunk_size": 1.5}, ("chunk_size:", "integer", "1.5")),
        ({"path": "triton"}, ("path", "torch", "triton")),
        ({"path": "hopper"}, ("path", "hopper", "CUDA")),
    ],
    ids=str,
)
def test_settings(op, setting, phrases, call):
    with refused(ValueError, *phrases):
        run(op, call, **setting)


@every_op
def test_an_unknown_option(op, call):
    with refused(TypeError, f"{op}() got an unexpected keyword argument 'Q_bias'"):
        run(op, call, Q_bias=call["q_bias"])


def test_q_and_v_share_a_dtype_that_nothing_is_cast_to(call):
    with refused(TypeError, "v:", "torch.float32", "torch.bfloat16"):
        m3.forward(**{**call, "v": call["v"].bfloat16()})


def test_a_state_that_is_not_four_tensors(call):
    with refused(TypeError, "initial_state:", "(angle, ssm, k, v)", "3 items"):
        m3.forward(**{**call, "initial_state": call["initial_state"][:3]})
    with refused(TypeError, "initial_state:", "Tensor"):
        m3.forward(**{**call, "initial_state": call["initial_state"].ssm})


def test_cu_seqlens(call):
    packed = make_call(CPU, lengths=(2, 3), state=True)
    bounds = packed["cu_seqlens"]
    with refused(ValueError, "cu_seqlens:", "B of 1", "2"):
        m3.forward(**call, cu_seqlens=bounds)
    with refused(TypeError, "cu_seqlens:", "torch.int32", "torch.float32"):
        m3.forward(**{**packed, "cu_seqlens": bounds.float()})
    with refused(ValueError, "cu_seqlens:", "(n + 1,)", "(1, 3)"):
        m3.forward(**{**packed, "cu_seqlens": bounds[None]})
    with refused(ValueError, "cu_seqlens:", "(n + 1,)", "(0,)"):
        m3.forward(**{**packed, "cu_seqlens": bounds[:0]})
    with refused(ValueError, "initial_state.angle:", "(1, 4, 4)", "(2, 4, 4)"):
        m3.forward(**{**packed, "cu_seqlens": bounds[:2]})


def test_output_gradients(call):
    dy = torch.zeros_like(call["v"])
    with refused(ValueError, "dy:", "(2, 5, 3, 4, 8)", "(2, 5, 4, 8)"):
        m3.backward(dy, **without(call, "mimo_o"))
    with refused(TypeError, "dy:", "torch.float32", "torch.float16"):
        m3.backward(dy.half(), **call)
    with refused(ValueError, "dstate.ssm:", "(2, 4, 8, 16)", "(2, 4, 16, 8)"):
        m3.backward(dy, **call, dstate=(None, call["initial_state"].ssm.mT, None, None))


@pytest.mark.parametrize(
    ("op", "extra", "kind", "phrases"),
    [
        ("step", {"slots": torch.zeros(3).int()}, ValueError, ("slots:", "(2,)", "(3,)")),
        ("step", {"slots": torch.zeros(2)}, TypeError, ("slots:", "torch.int32", "torch.float32")),
        ("step", {"out_slots": torch.zeros(2, 4).int()}, ValueError, ("out_slots:", "(2, 5)", "(2, 4)")),
        ("step", {"out": torch.zeros(2, 4, 8)}, ValueError, ("out:", "(2, 5, 4, 8)", "(2, 4, 8)")),
        ("step", {"seed": 3}, TypeError, ("seed:", "tensor", "int")),
        ("prefill", {"slots": torch.zeros(3).int()}, ValueError, ("slots:", "(2,)", "(3,)")),
        ("prefill", {"has_state": torch.ones(2)}, TypeError, ("has_state:", "torch.bool", "torch.float32")),
    ],
)
def test_pool_arguments(op, extra, kind, phrases, call):
    with refused(kind, *phrases):
        run(op, call, **extra)


@pytest.mark.parametrize("op", ["step", "prefill"])
def test_a_pool_without_slots(op, call):
    with refused(ValueError, "state:", "2 rows", "slots", "got 1"):
        run(op, {**call, "initial_state": [part[:1] for part in call["initial_state"]]})


def test_a_draft_that_is_too_long():
    with refused(ValueError, "v:", "16", "17"):
        run("step", make_call(CPU, seqlen=17, state=True))


def test_a_single_token_is_described_without_its_axis(call):
    with refused(ValueError, "dt: expected shape (B, H) = (2, 4)", "(2, 4, 5)"):
        run("step", {**tokens(call, 0), "dt": call["dt"]})


@pytest.mark.parametrize(
    ("name", "value"),
    [("n", -1), ("nheads", 0), ("headdim", 300), ("d_state", 7), ("num_angles", 9), ("mimo_rank", 9)],
)
def test_allocate_state_sizes(name, value):
    with refused(ValueError, f"{name}: expected", f"got {value}"):
        m3.allocate_state(**{"n": 1, "nheads": 2, "headdim": 8, "d_state": 16, "num_angles": 4, name: value})


def test_cumulative_angles(call):
    with refused(ValueError, "angles:", "(2, 4, 4)", "(2, 5, 4)"):
        m3.cumulative_angles(call["angles"], call["dt"].mT)
