import pytest
import torch
import torch.nn.functional as F
from support.family import (
    BF16,
    CONV,
    F16,
    F32,
    assert_close,
    check,
    conv_call,
    evaluate,
    in_every_dtype,
    map_floats,
    misaligned,
    normal,
    on_both,
    random_cotangents,
    reversed_axes,
    seq_idx_of,
    without,
)

in_both_layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["channels_last", "channels_first"])
at_every_width = pytest.mark.parametrize("width", [2, 3, 4])


def with_states(call):
    x = call["x"]
    states = normal(x.device, x.dtype, *x.shape[:2], call["weight"].shape[1] - 1)
    return {**call, "initial_states": states, "return_final_states": True}


def test_the_reference_is_torchs_convolution():
    x, weight, bias = (tensor.double() for tensor in without(conv_call("cpu"), "activation").values())
    want = F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=len(bias)))
    torch.testing.assert_close(CONV.reference(x, weight, bias, activation="silu"), want)


@pytest.mark.kernels_ci
@on_both
@in_both_layouts
@in_every_dtype
def test_dtypes_and_layouts(device, channels_last, dtype):
    call = conv_call(device, dtype, channels=132, channels_last=channels_last)
    y = check(CONV, call)["out0"]
    assert (y.dtype, y.stride()) == (dtype, call["x"].stride())


def test_float64():
    check(CONV, map_floats(torch.Tensor.double, with_states(conv_call("cpu"))))


@on_both
@in_both_layouts
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(("seqlen", "channels"), [(1, 4), (2, 1), (7, 3), (8, 8), (65, 33), (256, 2), (521, 4)])
def test_sizes(device, channels_last, dtype, seqlen, channels):
    check(CONV, conv_call(device, dtype, seqlen=seqlen, channels=channels, channels_last=channels_last))


@on_both
@in_both_layouts
@at_every_width
@pytest.mark.parametrize("seqlen", [0, 1, 2, 21, 32])
def test_states(device, channels_last, width, seqlen):
    check(CONV, with_states(conv_call(device, BF16, seqlen=seqlen, width=width, channels_last=channels_last)))


@on_both
@in_both_layouts
def test_the_bare_call(device, channels_last):
    check(CONV, without(conv_call(device, channels_last=channels_last), "bias", "activation"))


@on_both
@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (BF16, BF16, F32), (F32, BF16, BF16), (F16, BF16, F16)])
def test_parameter_dtypes(device, dtypes):
    call = conv_call(device, seqlen=20)
    call.update({name: call[name].to(dtype) for name, dtype in zip(("x", "weight", "bias"), dtypes)})
    got = check(CONV, call)
    assert (got["x"].dtype, got["weight"].dtype, got["bias"].dtype) == dtypes


@on_both
@in_both_layouts
@pytest.mark.parametrize(
    "view",
    [misaligned, reversed_axes, lambda x: misaligned(x.mT).mT, lambda x: x[:1, ..., :1].expand(x.shape)],
    ids=["odd_rows", "reversed", "odd_columns", "expanded"],
)
def test_views(device, channels_last, view):
    call = with_states(conv_call(device, BF16, seqlen=40, channels_last=channels_last))
    cotangents = random_cotangents(CONV.run, call)
    check(CONV, {**call, **{name: view(call[name]) for name in ("x", "weight", "initial_states")}}, cotangents)
    check(CONV, call, [view(dy) for dy in cotangents])


@on_both
@in_both_layouts
@pytest.mark.parametrize("empty", ["batch", "channels", "seqlen"])
def test_nothing_to_convolve(device, channels_last, empty):
    check(CONV, conv_call(device, channels_last=channels_last, **{empty: 0}))


@on_both
def test_the_final_states_may_overwrite_the_initial_ones(device):
    def in_two(x, **call):
        cache = x.new_zeros(*x.shape[:2], 3)
        call.update(initial_states=cache, return_final_states=True, final_states_out=cache)
        return torch.cat([CONV.run(part, **call)[0] for part in x.split([9, 1, 10], 2)], 2)

    check(CONV._replace(run=in_two), conv_call(device, seqlen=20))


@on_both
@in_both_layouts
@at_every_width
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_documents_and_padding(device, channels_last, width, index_dtype):
    seq_idx = seq_idx_of([[1, 2, 5, 1, 1, 14, 9, 7], [3, 37]], device).to(index_dtype)
    seq_idx[0, 33:], seq_idx[1, :3], seq_idx[0, 9] = -1, -1, 2
    call = conv_call(device, BF16, seqlen=40, width=width, channels_last=channels_last, seq_idx=seq_idx)
    y = check(CONV, call)["out0"]
    assert not y[0, :, 33:].any()


@on_both
@in_both_layouts
def test_a_nan_stays_in_its_document(device, channels_last):
    call = conv_call(device, batch=1, seqlen=30, channels_last=channels_last, seq_idx=seq_idx_of([[9, 12, 9]], device))
    (dy,) = random_cotangents(CONV.run, call)
    want = evaluate(CONV.reference, map_floats(torch.Tensor.double, call), [dy], ["x"])
    for tensor in (call["x"], dy):
        tensor[:, :, 8], tensor[:, :, 21] = torch.nan, torch.inf
    got = evaluate(CONV.run, call, [dy], ["x"])
    assert_close(*({name: x[:, :, 9:21] for name, x in results.items()} for results in (got, want)), F32)


@on_both
@in_both_layouts
@at_every_width
def test_a_nan_reaches_as_far_as_the_width(device, channels_last, width):
    call = conv_call(device, batch=1, seqlen=20, width=width, channels_last=channels_last)
    call["x"][0, 1, 7] = torch.nan
    assert CONV.run(**call).isnan().nonzero().tolist() == [[0, 1, 7 + back] for back in range(width)]


@pytest.mark.gpu
@in_both_layouts
def test_a_long_batch_against_the_torch_path_in_float64(channels_last):
    call = with_states(conv_call("cuda", BF16, batch=3, channels=1540, seqlen=9001, channels_last=channels_last))
    check(CONV._replace(reference=CONV.run), call)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(12, 70)}, r"x: expected shape \(B, C, L\), got \(12, 70\)"),
        ({"weight": torch.zeros(12, 1, 4)}, r"weight: expected shape \(C, W\) with C = 12 as in x, got \(12, 1, 4\)"),
        ({"weight": torch.zeros(12, 9)}, "weight: expected a width W from 2 to 8, got 9"),
        ({"weight": torch.zeros(12, 4).double()}, "weight: expected dtype .* got torch.float64"),
        ({"bias": torch.zeros(12, device="meta")}, "bias: expected device cpu, got meta"),
        ({"activation": "gelu"}, "activation: expected None, 'silu' or 'swish', got 'gelu'"),
        ({"seq_idx": torch.zeros(2, 69, dtype=torch.int32)}, r"seq_idx: expected shape \(B, L\) = \(2, 70\)"),
        ({"cu_seqlens": torch.tensor([0, 70])}, "cu_seqlens: expected packed inputs with a batch size B of 1"),
        ({"initial_states": torch.zeros(2, 12, 4)}, r"initial_states: expected shape .* = \(2, 12, 3\)"),
        ({"dilation": 0}, "dilation: expected a positive integer"),
        ({"dilation": 2**29}, "dilation: expected a reach"),
        ({"final_states_out": torch.zeros(2, 12, 3)}, "final_states_out: expected return_final_states=True"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CONV.run(**{**conv_call("cpu"), **changes})
