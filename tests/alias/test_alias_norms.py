"""The norms under their official signatures, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import error, m3
from support.family import BF16, F16, F32, F64, assert_close, evaluate, norm_call, normal, on_both, random_cotangents

rms_or_not = pytest.mark.parametrize("is_rms", [True, False], ids=["rms", "layer"])


def exact_norm(x, weight, bias, is_rms, size=None):
    groups = x.double().unflatten(-1, (-1, size or x.shape[-1]))
    normalised = (F.rms_norm if is_rms else F.layer_norm)(groups, groups.shape[-1:], eps=1e-6).flatten(-2)
    return normalised * weight + (0 if bias is None else bias)


@on_both
@rms_or_not
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("extras", [(), ("rowscale",), ("x1", "weight1", "bias1")], ids=["plain", "scaled", "parallel"])
def test_outputs_and_gradients(device, is_rms, dtype, extras):
    call = norm_call(device, dtype, options=["bias", "residual"])
    shapes = {"rowscale": (2, 5), "x1": (2, 5, 200), "weight1": (200,), "bias1": (200,)}
    call.update({name: normal(device, dtype, *shapes[name]) for name in extras})

    def run(**call):
        return (m3.rms_norm_fn if is_rms else m3.layer_norm_fn)(**call, prenorm=True)

    def exact(x, weight, bias, residual, rowscale=None, x1=0, weight1=None, bias1=None):
        total = x.double() * (1 if rowscale is None else rowscale[..., None]) + x1 + residual
        second = [] if weight1 is None else [exact_norm(total, weight1, bias1, is_rms)]
        return exact_norm(total, weight, bias, is_rms), *second, total

    cotangents = random_cotangents(run, call)
    assert {x.dtype for x in cotangents} == {dtype}
    assert_close(evaluate(run, call, cotangents), evaluate(exact, call, cotangents), dtype)


@on_both
@rms_or_not
def test_dropout_returns_the_masks_that_it_used_and_the_reference_takes_them(mamba_ssm, device, is_rms):
    call = norm_call(
        device, seqlen=50, options=["bias", "residual"], x1=normal(device, F32, 2, 50, 200), dropout_p=0.25
    )
    y, total, kept, kept1 = m3.layer_norm_fn(**call, prenorm=True, is_rms_norm=is_rms, return_dropout_mask=True)
    assert abs(kept.float().mean() - 0.75) < 0.02 and abs((kept & kept1).float().mean() - 0.75**2) < 0.02
    want = (call["x"].double() * kept + call["x1"] * kept1) / 0.75 + call["residual"]
    assert error(total, want) < 1e-6 and error(y, exact_norm(want, call["weight"], call["bias"], is_rms)) < 1e-5
    module = mamba_ssm.ops.triton.layer_norm
    reference = module.rms_norm_ref if is_rms else module.layer_norm_ref
    assert error(reference(**call, dropout_mask=kept, dropout_mask1=kept1), y) < 1e-5


@pytest.mark.parametrize(
    ("x", "residual", "residual_in_fp32", "total"),
    [
        (BF16, None, False, BF16),
        (BF16, None, True, F32),
        (BF16, BF16, True, BF16),
        (BF16, F32, False, F32),
        (BF16, F16, False, F16),
        (F32, BF16, False, BF16),
        (F64, None, True, F64),
    ],
)
def test_the_sum_has_the_official_dtype(x, residual, residual_in_fp32, total):
    call = norm_call("cpu", x, bias=None, residual=residual and normal("cpu", residual, 2, 5, 200))
    results = m3.rms_norm_fn(**call, prenorm=True, residual_in_fp32=residual_in_fp32, return_dropout_mask=True)
    assert (results[0].dtype, results[1].dtype, *results[2:]) == (x, total, None, None)
    assert error(results[1], call["x"].double() + (call["residual"] if residual else 0)) < 4e-3


@on_both
@rms_or_not
@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_the_gated_norm_takes_a_gate_of_another_dtype(mamba_ssm, device, is_rms, norm_before_gate):
    module, call = mamba_ssm.ops.triton.layernorm_gated, norm_call(device, options=["bias"])
    x, weight, bias, z = *call.values(), normal(device, BF16, 2, 5, 200)
    before, after = (1, F.silu(z.double())) if norm_before_gate else (F.silu(z.double()), 1)
    want = exact_norm(x * before, weight, bias, is_rms, 50) * after
    for function in (module.rmsnorm_fn, module.rms_norm_ref) if is_rms else (module.layernorm_fn,):
        y = function(x, weight, bias, z, 1e-6, 50, norm_before_gate)
        assert y.dtype == F32 and error(y, want) < 1e-5


def test_the_reference_rounds_more_without_upcast(mamba_ssm):
    call, reference = norm_call("cpu", BF16, options=["bias"]), mamba_ssm.ops.triton.layernorm_gated.rms_norm_ref
    want = exact_norm(*call.values(), True)
    assert error(reference(**call), want) < error(reference(**call, upcast=False), want) < 1e-2


def test_a_norm_and_a_linear_layer(mamba_ssm):
    x, weight, bias, residual = norm_call("cpu", options=["bias", "residual"]).values()
    linear = torch.nn.Linear(200, 7)
    function = mamba_ssm.ops.triton.layer_norm.layer_norm_linear_fn
    y, total = function(x, weight, bias, linear.weight, linear.bias, residual, prenorm=True)
    assert torch.equal(total, x + residual) and error(y, linear(exact_norm(total, weight, bias, False).float())) < 1e-5


@pytest.mark.parametrize(
    "mistake", [{"dropout_p": 1.0}, {"bias1": torch.ones(200)}, {"x1": torch.ones(200)}, {"rowscale": torch.ones(5)}]
)
def test_mistakes_are_named(mistake):
    with pytest.raises(ValueError, match=f"^{next(iter(mistake))}: expected"):
        m3.layer_norm_fn(**norm_call("cpu", options=["bias"]), **mistake)
