"""The Mamba-1 scan and its gradients against the float64 recurrence."""

import math

import pytest
import torch
from support import assert_equal, error, m3, peak_bytes
from support.selective import (
    WIDE,
    assert_accurate,
    channel_last,
    check_scan,
    cotangents_for,
    each_dtype,
    exact_results,
    make_scan,
    on_both,
    results,
    tensors_in,
)

ALL_OPTIONS = ("D", "z", "delta_bias", "initial_state")


def test_reference_on_two_tokens():
    def row(*values):
        return torch.tensor([[values]], dtype=torch.float64)

    A = torch.tensor([[-math.log(2)]], dtype=torch.float64)
    y, last = m3.selective_scan_reference(
        row(3, 5), row(1, 2), A, row(2, 1), row(1, 10), torch.tensor([0.5]), return_last_state=True
    )
    # h is 1 * 3 * 2, and then 6 / 4 + 2 * 5 * 1.
    torch.testing.assert_close(y, row(6 + 1.5, 115 + 2.5))
    torch.testing.assert_close(last, row(11.5))


@pytest.mark.kernels_ci
@on_both
@each_dtype
def test_dtypes(device, dtype):
    check_scan(make_scan(device, dtype, d_state=16, length=136, options=ALL_OPTIONS))


@on_both
@pytest.mark.parametrize("length", [1, 2, 15, 17, 50, 63, 64, 65, 197])
def test_lengths(device, length):
    check_scan(make_scan(device, torch.bfloat16 if length % 3 else torch.float32, length=length))


@on_both
@pytest.mark.parametrize("d_state", [1, 3, 4, 8, 17, 32, 64, 255, 256])
def test_state_sizes(device, d_state):
    check_scan(make_scan(device, batch=1, dim=9, length=70, d_state=d_state, options=ALL_OPTIONS))


@on_both
@pytest.mark.parametrize("dim", [1, 31, 32, 33, 100])
def test_channels(device, dim):
    check_scan(make_scan(device, dim=dim, length=20))


@on_both
@pytest.mark.parametrize(
    ("B", "C"),
    [(1, 1), (2, 2), (72, 72), (None, 3), (2, 3), ("constant", None), (2, "constant"), ("constant", "constant")],
)
def test_forms_of_B_and_C(device, B, C):
    check_scan(make_scan(device, batch=1 if B == 72 else 2, dim=72, length=68, B=B, C=C, options=ALL_OPTIONS))


@on_both
@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("options", [(), ("D",), ("z",), ("delta_bias",)], ids=lambda names: "".join(names) or "none")
def test_options(device, options, softplus):
    check_scan(make_scan(device, length=70, options=options, softplus=softplus))


@on_both
@pytest.mark.parametrize("used", [0, 1], ids=["y", "last_state"])
def test_loss_on_one_output(device, used):
    call = make_scan(device, length=20)
    check_scan(call, [seed if index == used else None for index, seed in enumerate(cotangents_for(call))])


@on_both
def test_parameters_in_16_bits_and_B_in_32(device):
    call = make_scan(device, torch.bfloat16, C="constant", options=ALL_OPTIONS)
    call.update({name: x.bfloat16() for name, x in tensors_in(call).items()}, B=call["B"].float())
    check_scan(call)


def sliced(x, offset, extra):
    wide = x.new_full((*x.shape[:-1], offset + x.shape[-1] + extra), math.nan)
    return wide[..., offset : offset + x.shape[-1]].copy_(x)


LAYOUTS = {
    "channel_last": channel_last,
    "batch_inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "aligned_slice": lambda x: sliced(x, 8, 8 + -x.shape[-1] % 8),
    "odd_slice": lambda x: sliced(x, 1, 2),
    "aligned_slice_of_channels": lambda x: sliced(x.mT, 8, 8 + -x.shape[1] % 8).mT,
    "odd_slice_of_channels": lambda x: sliced(x.mT, 3, 2).mT,
    "every_other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("dim", "length", "groups"), [(40, 72, None), (38, 67, None), (72, 24, 2)])
def test_layouts_change_nothing(device, dtype, dim, length, groups):
    call = make_scan(device, dtype, dim=dim, length=length, d_state=4, B=groups, C=groups)
    dy, dlast = cotangents_for(call)
    want = results(call, (dy, dlast))
    for layout in LAYOUTS.values():
        views = {name: layout(call[name]) for name in (*WIDE, "B", "C")}
        assert_equal(results({**call, **views, "A": channel_last(call["A"])}, (layout(dy), layout(dlast))), want)
    for name in WIDE:
        assert_equal(results({**call, name: channel_last(call[name])}, (dy, dlast)), want)


@on_both
def test_results_follow_the_layout_of_their_inputs(device):
    call = make_scan(device, length=8)
    call.update(u=LAYOUTS["odd_slice_of_channels"](call["u"]), z=channel_last(call["z"]))
    got = results(call, cotangents_for(call))
    assert all(got[name].mT.is_contiguous() for name in ("y", "u", "z")) and got["delta"].is_contiguous()


@on_both
def test_expanded_inputs_and_cotangent(device):
    call = make_scan(device)
    call.update({name: call[name][:1].expand_as(call[name]) for name in ("delta", "A", "B")})
    check_scan(call, (torch.ones((), device=device).expand_as(call["u"]), None))


@on_both
@pytest.mark.parametrize("empty", ["batch", "dim", "length"])
def test_empty(device, empty):
    call = make_scan(device, C="constant", options=ALL_OPTIONS, **{empty: 0})
    dy, dlast = cotangents_for(call)
    got = results(call, (dy, dlast))
    assert got.pop("y").shape == call["u"].shape
    assert torch.equal(got.pop("last_state"), call["initial_state"]) and torch.equal(got.pop("initial_state"), dlast)
    assert all(x.shape == call[name].shape and not x.any() for name, x in got.items())


@on_both
@pytest.mark.parametrize("cut", [1, 37, 64])
def test_split_with_the_state_handed_over(device, cut):
    def in_two(initial_state=None, return_last_state=True, **call):
        parts = []
        for tokens in (slice(None, cut), slice(cut, None)):
            piece = {name: call[name][..., tokens] for name in (*WIDE, "B", "C")}
            y, initial_state = m3.selective_scan_fn(
                **{**call, **piece}, initial_state=initial_state, return_last_state=True
            )
            parts.append(y)
        return torch.cat(parts, -1), initial_state

    call = make_scan(device)
    cotangents = cotangents_for(call)
    assert_accurate(results(call, cotangents, in_two), exact_results(call, cotangents), torch.float32)


@on_both
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_poison_stays_in_its_sequence_and_channel_and_never_goes_back_in_time(device, poison):
    call = make_scan(device, batch=3)
    cotangents = cotangents_for(call)
    want = results(call, cotangents)
    call["delta"][1, 5, 21] = call["u"][1, 9, 40] = poison
    got = results(call, cotangents)
    for name in ("y", "last_state", *WIDE, "B", "C"):
        assert torch.equal(got[name][::2], want[name][::2]), name
    touched = torch.zeros_like(got["y"], dtype=torch.bool)
    touched[1, 5, 21:] = touched[1, 9, 40:] = True
    assert torch.equal(got["y"][~touched], want["y"][~touched]) and not got["y"][touched].isfinite().any()


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_extreme_steps_decays_and_gates(device, dtype):
    call = make_scan(device, dtype, length=70)
    call["delta"] = (40 * torch.randn_like(call["delta"])).clamp_max(20)
    call["z"] = 60 * call["z"]
    call["A"][:, :3] = torch.tensor([0.0, -1e-6, -1e9], device=device)
    got, want = results(call, seeds := cotangents_for(call)), exact_results(call, seeds)
    assert_accurate(got, want, dtype)


@on_both
def test_infinite_decay_forgets_at_once(device):
    call = make_scan(device, length=70)
    cotangents = cotangents_for(call)
    call["A"][:, 0] = -1e30
    want = exact_results(call, cotangents)
    call["A"][:, 0] = -math.inf
    assert_accurate(results(call, cotangents), want, torch.float32)


@on_both
@pytest.mark.parametrize("shift", [-15.0, -8.0, 25.0])
def test_softplus_and_gate_keep_their_relative_accuracy(device, shift):
    call = make_scan(device, length=20, options=("z", "delta_bias"))
    call["delta_bias"].fill_(shift)
    call["z"] += shift
    call["A"] *= 0.01
    check_scan(call)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("batch", "length"), [(1, 450), (1, 8392), (70, 264)], ids=["cut", "long_pieces", "uncut"])
@pytest.mark.parametrize(
    ("layout", "B", "C", "options"),
    [(torch.clone, 2, 2, ALL_OPTIONS), (channel_last, None, "constant", ALL_OPTIONS), (torch.clone, "constant", 1, ())],
    ids=["grouped", "channel_last", "bare"],
)
def test_sequences_whole_and_in_pieces(dtype, batch, length, layout, B, C, options):
    """The kernels cut sequences only when the batch is too small to fill the card."""
    call = make_scan("cuda", dtype, batch=batch, dim=80, length=length, d_state=18, B=B, C=C, options=options)
    call.update({name: layout(call[name]) for name in WIDE if name in call}, A=call["A"] * 0.03)
    check_scan(call)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(("batch", "dim", "length"), [(5, 4096, 130), (70_000, 2, 3)])
def test_large(dtype, batch, dim, length):
    check_scan(make_scan("cuda", dtype, batch=batch, dim=dim, length=length, d_state=4 if batch > 100 else 16))


@pytest.mark.gpu
def test_32768_tokens_with_a_long_memory():
    call = make_scan("cuda", batch=1, dim=64, length=32768, d_state=16)
    check_scan({**call, "A": call["A"] * torch.logspace(-4, 0, 16, device="cuda")})


@pytest.mark.gpu
def test_a_million_tokens():
    call = make_scan("cuda", batch=1, dim=8, length=2**20, d_state=4)
    call["delta_bias"].fill_(-1)
    call["A"].clamp_(max=-0.5)
    # The state forgets within 400 tokens, so the end of the sequence is a scan of its own.
    tail = {**call, **{name: call[name][..., -1000:] for name in (*WIDE, "B", "C")}}
    dy, dlast = cotangents_for(call)
    got, want = results(call, (dy, dlast)), exact_results(tail, (dy[..., -1000:], dlast))
    ends = [{name: named[name][..., -600:] for name in ("y", "last_state", *WIDE, "B", "C")} for named in (got, want)]
    assert_accurate(*ends, torch.float32)


@pytest.mark.gpu
def test_views_past_2_to_the_31():
    call = make_scan("cuda", torch.bfloat16, batch=1, dim=40, length=40)
    cotangents = cotangents_for(call)
    want = results(call, cotangents)
    memory = torch.empty(40, 2**26, dtype=torch.bfloat16, device="cuda")
    views = {"u": memory[None, :, :40], "delta": memory[None, :, 64:104].mT, "z": memory[None, :, 129:169]}
    assert_equal(results({**call, **{name: x.copy_(call[name]) for name, x in views.items()}}, cotangents), want)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_repeats_bitwise_on_a_full_card(dtype):
    call = make_scan("cuda", dtype, batch=6, dim=4096, length=200, d_state=16)
    cotangents = cotangents_for(call)
    want = results(call, cotangents)
    same = [(x == want[name]).all() for _ in range(200) for name, x in results(call, cotangents).items()]
    assert torch.stack(same).all()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.clone, channel_last])
def test_states_are_never_stored(layout):
    call = make_scan("cuda", batch=8, dim=2048, length=1024, d_state=16)
    call.update({name: layout(call[name]) for name in WIDE})
    cotangents, size = cotangents_for(call), call["u"].nbytes
    assert peak_bytes(lambda: m3.selective_scan_fn(**call)) < 1.1 * size
    # y and three gradients take four times the size of u, and the states would take sixteen.
    assert peak_bytes(lambda: results(call, cotangents)) < 5.6 * size


@on_both
def test_float64_takes_the_torch_path(device):
    call = make_scan(device, length=70, dim=3, options=ALL_OPTIONS)
    call.update({name: x.double() for name, x in tensors_in(call).items()}, path=None)
    cotangents = cotangents_for(call)
    got, want = results(call, cotangents), exact_results(call, cotangents)
    assert max(error(got[name], want[name]) for name in got) < 1e-10
