"""Wide and dilated filters, and states beside documents."""

import pytest
import torch
import torch.nn.functional as F
from support.family import (
    BF16,
    CONV,
    F32,
    bounds_of,
    check,
    conv_call,
    in_every_dtype,
    misaligned,
    normal,
    on_both,
    seq_idx_of,
    without,
)

in_both_layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["channels_last", "channels_first"])
with_each_filter = pytest.mark.parametrize(("width", "dilation"), [(4, 1), (5, 1), (8, 1), (2, 5), (4, 3), (7, 2)])
LENGTHS = [0, 1, 2, 25, 0, 9, 3]


def with_states(call, rows=2):
    x, reach = call["x"], (call["weight"].shape[1] - 1) * call.get("dilation", 1)
    return {**call, "initial_states": normal(x.device, x.dtype, rows, x.shape[1], reach), "return_final_states": True}


def test_the_reference_is_torchs_convolution():
    x, weight, bias = (tensor.double() for tensor in without(conv_call("cpu", width=7), "activation").values())
    want = F.conv1d(F.pad(x, (18, 0)), weight[:, None], bias, groups=len(bias), dilation=3)
    torch.testing.assert_close(CONV.reference(x, weight, bias, dilation=3), want)


@on_both
@in_both_layouts
@in_every_dtype
@pytest.mark.parametrize(("width", "dilation"), [(6, 1), (8, 1), (4, 3), (8, 2)])
def test_dtypes_and_layouts(device, channels_last, dtype, width, dilation):
    call = conv_call(device, dtype, channels=66, seqlen=72, channels_last=channels_last, width=width, dilation=dilation)
    y = check(CONV, call)["out0"]
    assert (y.dtype, y.stride()) == (dtype, call["x"].stride())


@on_both
@in_both_layouts
@with_each_filter
@pytest.mark.parametrize(("seqlen", "dtype"), [(0, F32), (1, BF16), (6, F32), (37, BF16), (41, F32)])
def test_states(device, channels_last, width, dilation, seqlen, dtype):
    call = conv_call(device, dtype, seqlen=seqlen, width=width, dilation=dilation, channels_last=channels_last)
    check(CONV, with_states(call))


@on_both
@in_both_layouts
@with_each_filter
def test_odd_rows_and_columns(device, channels_last, width, dilation):
    call = conv_call(device, BF16, seqlen=40, channels=5, width=width, dilation=dilation, channels_last=channels_last)
    check(CONV, {**with_states(call), "x": misaligned(call["x"].mT).mT if channels_last else misaligned(call["x"])})


@on_both
@in_both_layouts
@with_each_filter
def test_states_belong_to_the_first_and_last_document(device, channels_last, width, dilation):
    seq_idx = seq_idx_of([[1, 1, 6, 1, 29, 2], [20, 20], [2, 38]], device) % 2 + 5
    seq_idx[2, :2] = -1
    call = conv_call(device, batch=3, seqlen=40, width=width, dilation=dilation, channels_last=channels_last)
    check(CONV, with_states({**call, "seq_idx": seq_idx}, 3))


@on_both
@in_both_layouts
@with_each_filter
@pytest.mark.parametrize("given", ["initial_states", "seq_idx", "neither", "both"])
def test_each_packed_sequence_has_its_own_states(device, channels_last, width, dilation, given):
    call = conv_call(device, batch=1, seqlen=44, width=width, dilation=dilation, channels_last=channels_last)
    call = with_states({**call, "cu_seqlens": bounds_of(LENGTHS, device) + 2}, len(LENGTHS))
    if given in ("seq_idx", "both"):
        call["seq_idx"] = seq_idx_of([[7, 21, 13, 3]], device)
    check(CONV, call if given in ("initial_states", "both") else without(call, "initial_states"))


def test_the_reference_runs_packed_sequences_as_it_runs_them_alone():
    call = with_states(conv_call("cpu", batch=1, seqlen=sum(LENGTHS)), len(LENGTHS))
    parts = zip(call["x"].split(LENGTHS, 2), call["initial_states"].split(1))
    ys, finals = zip(*[CONV.reference(**{**call, "x": x, "initial_states": states}) for x, states in parts])
    got = CONV.reference(**call, cu_seqlens=bounds_of(LENGTHS, "cpu"))
    torch.testing.assert_close(got, (torch.cat(ys, 2), torch.cat(finals)))


@on_both
def test_packed_final_states_may_overwrite_the_initial_ones(device):
    def in_place(initial_states, **call):
        cache = initial_states.clone()
        return CONV.run(**call, initial_states=cache, final_states_out=cache)

    call = conv_call(device, batch=1, seqlen=sum(LENGTHS), cu_seqlens=bounds_of(LENGTHS, device))
    check(CONV._replace(run=in_place), with_states(call, len(LENGTHS)))


@on_both
@in_both_layouts
@with_each_filter
def test_a_nan_reaches_only_the_taps(device, channels_last, width, dilation):
    call = conv_call(device, batch=1, seqlen=30, width=width, dilation=dilation, channels_last=channels_last)
    call["x"][0, 1, 7] = torch.nan
    assert CONV.run(**call).isnan().nonzero().tolist() == [[0, 1, 7 + back * dilation] for back in range(width)]


@pytest.mark.gpu
@in_both_layouts
@pytest.mark.parametrize(("width", "dilation", "dtype"), [(8, 1, BF16), (8, 1, F32), (4, 3, BF16), (5, 70, F32)])
def test_a_long_batch_against_the_torch_path_in_float64(channels_last, width, dilation, dtype):
    call = conv_call("cuda", dtype, channels=130, seqlen=3001, channels_last=channels_last, width=width)
    call.update(dilation=dilation, seq_idx=seq_idx_of([[1000, 3, 1998], [3001]], "cuda"))
    check(CONV._replace(reference=CONV.run), with_states(call))
