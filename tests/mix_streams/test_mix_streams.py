import pytest
import torch
from support.family import (
    BF16,
    F16,
    F32,
    MIX,
    check,
    evaluate,
    in_every_dtype,
    map_floats,
    misaligned,
    mix_call,
    on_both,
    random_cotangents,
    reversed_axes,
)


@on_both
def test_h_is_indexed_output_first(device):
    h = torch.tensor([[1.0, 10.0], [100.0, 1000.0]], device=device)[None, None]
    x = torch.tensor([[1.0], [2.0]], device=device)[None, None]
    assert MIX.run(h, x).flatten().tolist() == MIX.reference(h, x).flatten().tolist() == [21, 2100]


@pytest.mark.kernels_ci
@on_both
@in_every_dtype
@pytest.mark.parametrize("out_dtype", [None, BF16, F16])
def test_dtypes(device, dtype, out_dtype):
    got = check(MIX, mix_call(device, dtype, out_dtype=out_dtype))
    assert (got["out0"].dtype, got["h"].dtype, got["x"].dtype) == (out_dtype or F32, F32, dtype)


def test_float64():
    check(MIX, map_floats(torch.Tensor.double, mix_call("cpu")))


@on_both
@pytest.mark.parametrize("streams", range(2, 9))
@pytest.mark.parametrize("channels", [1, 7, 128, 1028, 4099])
def test_sizes(device, streams, channels):
    check(MIX, mix_call(device, batch=1, seqlen=2, streams=streams, channels=channels))


@on_both
@pytest.mark.parametrize("view", [misaligned, reversed_axes, lambda x: x[:1, :, :1].expand(x.shape)])
def test_views(device, view):
    call = mix_call(device)
    check(MIX, map_floats(view, call), [view(dy) for dy in random_cotangents(MIX.run, call)])


@on_both
@pytest.mark.parametrize("empty", ["batch", "seqlen", "channels"])
def test_nothing_to_mix(device, empty):
    check(MIX, mix_call(device, **{empty: 0}))


@on_both
def test_a_nan_stays_in_its_token(device):
    call = mix_call(device, streams=3)
    call["x"][0, 1, 2, 5] = torch.nan
    got = evaluate(MIX.run, call, [torch.ones(call["x"].shape, device=device)])
    assert got["out0"].isnan().nonzero().tolist() == [[0, 1, i, 5] for i in range(3)]
    assert got["h"].isnan().nonzero().tolist() == [[0, 1, i, 2] for i in range(3)]
    assert got["x"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, x: (h, x[0]), r"x: expected shape \(B, S, n, C\), got \(3, 4, 200\)"),
        (lambda h, x: (h[..., :1, :1], x[:, :, :1]), "x: expected a number of streams n from 2 to 8, got 1"),
        (lambda h, x: (h, x.repeat(1, 1, 3, 1)), "x: expected a number of streams n from 2 to 8, got 12"),
        (lambda h, x: (h[..., :3], x), r"h: expected shape \(B, S, n, n\) = \(2, 3, 4, 4\), got \(2, 3, 4, 3\)"),
        (lambda h, x: (h.double(), x), "h: expected dtype .* got torch.float64"),
        (lambda h, x: (h.to("meta"), x), "h: expected device cpu, got meta"),
        (lambda h, x: (h, x.long()), "x: expected dtype .* got torch.int64"),
        (lambda h, x: (h, x, torch.int32), "out_dtype: expected dtype .* got torch.int32"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MIX.run(*change(**mix_call("cpu")))
