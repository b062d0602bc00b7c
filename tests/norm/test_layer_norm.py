"""What subtracting the mean changes. All else is `rms_norm`'s code, and is tested there."""

import pytest
import torch
import torch.nn.functional as F
from support.family import BF16, LAYER_NORM, NORM_KINDS, check, in_every_dtype, norm_call, on_both

of_every_kind = pytest.mark.parametrize("kind", NORM_KINDS.values(), ids=NORM_KINDS.keys())


def off_centre(*arguments, mean=2.0, **settings):
    call = norm_call(*arguments, **settings)
    return {**call, "x": call["x"] + mean}


def test_the_reference_is_torchs_norm():
    x, weight, bias = (tensor.double() for tensor in off_centre("cpu", options=["bias"]).values())
    want = F.layer_norm(x, weight.shape, weight, bias, eps=0.5)
    torch.testing.assert_close(LAYER_NORM.reference(x, weight, bias, eps=0.5), want)


@pytest.mark.kernels_ci
@on_both
@in_every_dtype
@of_every_kind
def test_dtypes(device, dtype, kind):
    assert check(LAYER_NORM, off_centre(device, dtype, **kind))["out0"].dtype == dtype


@on_both
@pytest.mark.parametrize("channels", [3, 16, 50, 128, 512, 516, 2560, 8192, 8196])
def test_widths(device, channels):
    check(LAYER_NORM, off_centre(device, BF16, seqlen=3, channels=channels, options=["bias"], eps=0.1))


@on_both
@of_every_kind
@pytest.mark.parametrize(("groups", "size"), [(3, 10), (5, 64), (2, 641)])
def test_groups(device, kind, groups, size):
    check(LAYER_NORM, off_centre(device, seqlen=3, channels=groups * size, group_size=size, **kind))


@on_both
@pytest.mark.parametrize(("seqlen", "channels"), [(150, 4100), (9001, 64)])
def test_more_tokens_than_the_card_holds_at_once(device, seqlen, channels):
    check(LAYER_NORM, off_centre(device, BF16, seqlen=seqlen, channels=channels, options=["bias"]))


@on_both
def test_a_large_mean_does_not_swallow_the_variance(device):
    call = off_centre(device, mean=1e4, channels=1000)
    got, want = LAYER_NORM.run(**call), LAYER_NORM.reference(**call)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=5e-3)  # float32 holds 1e4 to 5e-4, its square to 4
