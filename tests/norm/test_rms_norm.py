import pytest
import torch
import torch.nn.functional as F
from support.family import (
    BF16,
    F16,
    F32,
    NORM,
    NORM_KINDS,
    check,
    evaluate,
    in_every_dtype,
    map_floats,
    misaligned,
    norm_call,
    on_both,
    random_cotangents,
    reversed_axes,
)

of_every_kind = pytest.mark.parametrize("kind", NORM_KINDS.values(), ids=NORM_KINDS.keys())


def test_the_reference_is_torchs_norm():
    x, weight = (tensor.double() for tensor in norm_call("cpu").values())
    torch.testing.assert_close(NORM.reference(x, weight, eps=0.5), F.rms_norm(x, weight.shape, weight, eps=0.5))


@pytest.mark.kernels_ci
@on_both
@in_every_dtype
@of_every_kind
def test_dtypes(device, dtype, kind):
    assert check(NORM, norm_call(device, dtype, **kind))["out0"].dtype == dtype


@of_every_kind
def test_float64(kind):
    check(NORM, map_floats(torch.Tensor.double, norm_call("cpu", **kind)))


@on_both
@pytest.mark.parametrize("channels", [1, 3, 16, 50, 128, 512, 516, 2560, 8192, 8196])
def test_widths(device, channels):
    check(NORM, norm_call(device, BF16, seqlen=3, channels=channels, options=["bias"], eps=0.1))


@on_both
@of_every_kind
@pytest.mark.parametrize(("groups", "size"), [(3, 10), (5, 64), (2, 640)])
def test_groups(device, kind, groups, size):
    check(NORM, norm_call(device, seqlen=3, channels=groups * size, group_size=size, **kind))


@on_both
@pytest.mark.parametrize(("seqlen", "channels"), [(150, 4100), (9001, 64)])
def test_more_tokens_than_the_card_holds_at_once(device, seqlen, channels):
    check(NORM, norm_call(device, BF16, seqlen=seqlen, channels=channels, options=["bias"]))


@on_both
@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize(
    ("residual_dtype", "in_fp32", "stream_dtype"),
    [(None, False, BF16), (None, True, F32), (BF16, False, BF16), (BF16, True, F32), (F32, False, F32)],
)
def test_the_residual_stream(device, prenorm, residual_dtype, in_fp32, stream_dtype):
    call = norm_call(device, BF16, prenorm=prenorm, residual_in_fp32=in_fp32)
    if residual_dtype:
        call["residual"] = torch.randn_like(call["x"], dtype=residual_dtype)
    # The backward reads the stream as it was stored.
    got = check(NORM, call, rounding=stream_dtype)
    assert not prenorm or got["out1"].dtype == stream_dtype


@on_both
def test_only_the_stream_is_used(device):
    def stream_of(function):
        return lambda **call: function(**call)[1]

    check(
        NORM._replace(run=stream_of(NORM.run), reference=stream_of(NORM.reference)),
        norm_call(device, BF16, **NORM_KINDS["residual"]),
    )


@on_both
@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (BF16, BF16, F32), (F32, BF16, BF16), (F16, BF16, F16)])
def test_parameter_dtypes(device, dtypes):
    call = norm_call(device, options=["bias"])
    call.update({name: call[name].to(dtype) for name, dtype in zip(("x", "weight", "bias"), dtypes)})
    got = check(NORM, call)
    assert (got["x"].dtype, got["weight"].dtype, got["bias"].dtype) == dtypes


@on_both
@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 1, 3, 40), (0, 40), (2, 0, 40)])
def test_any_leading_axes_with_or_without_a_weight(device, shape):
    call = norm_call(device, channels=40, options=["bias"], x=torch.randn(shape, device=device))
    check(NORM, call)
    check(NORM, {**call, "weight": None})


@on_both
@of_every_kind
@pytest.mark.parametrize(
    "view",
    [
        misaligned,
        reversed_axes,
        lambda x: x.tile(2)[..., :200],
        lambda x: x[:1].expand(x.shape),
    ],
    ids=["odd", "reversed", "slice", "expanded"],
)
def test_views(device, kind, view):
    call = norm_call(device, BF16, **kind)
    check(NORM, map_floats(view, call), [view(dy) for dy in random_cotangents(NORM.run, call)])


@on_both
def test_a_nan_stays_in_its_group(device):
    call = norm_call(device, channels=48, group_size=16)
    call["x"][1, 2, 20] = torch.nan
    got = evaluate(NORM.run, call, [torch.ones_like(call["x"])])
    for name in ("out0", "x"):
        assert got[name].isnan().nonzero().tolist() == [[1, 2, channel] for channel in range(16, 32)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(())}, r"x: expected shape \(\.\.\., C\)"),
        ({"weight": torch.zeros(100)}, r"weight: expected shape \(C,\) = \(200,\), got \(100,\)"),
        ({"bias": 1e-5}, "bias: expected a tensor, got float"),
        ({"residual": torch.zeros(2, 5, 200).half()}, "residual: expected dtype torch.float32, got torch.float16"),
        ({"z": torch.zeros(2, 5, 200, device="meta")}, "z: expected device cpu, got meta"),
        ({"z": torch.zeros(2, 5, 200), "prenorm": True}, "z: expected neither residual nor prenorm"),
        ({"eps": -1.0}, "eps: expected a number that is at least 0"),
        ({"group_size": 64}, "group_size: expected a divisor of the 200 channels of x, got 64"),
        ({"dropout_p": 0.1}, "dropout_p"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NORM.run(**{**norm_call("cpu"), **changes})
