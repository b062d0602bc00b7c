"""`Mamba3` over whole sequences, against the layer in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    HOPPER,
    KERNELS,
    PORTABLE,
    PORTABLE_FLOAT32,
    assert_equal,
    m3,
    on,
    poisoned_memory,
    siso_and_mimo,
)
from support.layer import (
    EVERYWHERE,
    assert_output,
    assert_results,
    assert_state,
    check_layer,
    exact_layer,
    exact_results,
    make_input,
    make_layer,
    results_of,
)

SETTINGS = {
    "groups": {"ngroups": 2, "rank": 2},
    "a_group_per_head": {"nheads": 3, "ngroups": 3},
    "norm": {"is_outproj_norm": True},
    "mimo_norm": {"is_outproj_norm": True, "rank": 4},
    "mimo_of_rank_1": {"rank": 1},
    "softplus": {"A_activation": "softplus"},
    "high_floor": {"A_floor": 0.8},
    "every_pair_turns": {"rope_fraction": 1.0},
    "no_rotation": {"rope_fraction": 0.0},
    "odd_width": {"nheads": 1},
    "more_heads_than_a_warp": {"nheads": 40},
}


@pytest.mark.kernels_ci
@on(*EVERYWHERE)
@siso_and_mimo
def test_output_and_gradients(target, rank):
    with poisoned_memory(target.device):
        check_layer(make_layer(target, rank=rank))


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(target, name):
    with poisoned_memory(target.device):
        check_layer(make_layer(target, **SETTINGS[name]), seqlen=37)


@on(PORTABLE, PORTABLE_FLOAT32)
@pytest.mark.parametrize("d_state, headdim", [(2, 8), (6, 3), (24, 8), (50, 12), (200, 8), (256, 16)])
def test_sizes(target, d_state, headdim):
    with poisoned_memory(target.device):
        check_layer(make_layer(target, rank=3, d_state=d_state, headdim=headdim, rope_fraction=0.64), seqlen=19)


@pytest.mark.parametrize("target, dtype", [CPU.param(torch.float64), HOPPER.param(torch.float16)])
def test_other_dtypes(target, dtype):
    check_layer(make_layer(target, rank=2, dtype=dtype), seqlen=20)


@on(*EVERYWHERE)
def test_each_norm_has_its_own_eps(target):
    layer = make_layer(target)
    layer.B_norm.eps, layer.C_norm.eps = 0.5, 2.0
    check_layer(layer, seqlen=9)


@on(*KERNELS)
def test_more_tokens_than_the_backward_has_blocks(target):
    layer = make_layer(target, nheads=2)
    u, dy = make_input(layer, 3, 5501), make_input(layer, 3, 5501)
    got = results_of(layer, layer, u, dy)
    layer.double().path = "torch"
    assert_results(got, results_of(layer, layer, u.double(), dy), target.dtype)


@on(*EVERYWHERE)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens(target, shape):
    layer = make_layer(target, rank=2, is_outproj_norm=True)
    u = make_input(layer, *shape)
    seq_idx = torch.zeros(shape, dtype=torch.int32, device=target.device)
    with poisoned_memory(target.device):
        got = results_of(lambda u: layer(u, seq_idx), layer, u, u)
    assert got["y"].shape == u.shape
    assert not any(x.any() for x in got.values())


def bounds_of(lengths, target):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=target.device)


@on(*EVERYWHERE)
@siso_and_mimo
def test_packed_sequences(target, rank):
    layer, bounds = make_layer(target, rank=rank), bounds_of([3, 0, 66, 1, 10], target)
    u, dy = make_input(layer, 1, 80), make_input(layer, 1, 80)
    got = results_of(lambda u: layer(u, cu_seqlens=bounds), layer, u, dy)
    assert_results(got, exact_results(layer, u, dy, cu_seqlens=bounds), target.dtype)


@pytest.mark.kernels_ci
@on(*EVERYWHERE)
@siso_and_mimo
def test_seq_idx_keeps_documents_apart(target, rank):
    layer, lengths = make_layer(target, rank=rank), [5, 1, 58, 6, 1, 1, 1, 30, 37]
    # Numbers come back, and the second row starts with the number that ends the first.
    numbers = torch.tensor([0, 1, 0, 7, 7, 2, 3, 2, -1]).repeat_interleave(torch.tensor(lengths))
    seq_idx = numbers.view(2, 70).to(target.device)
    u, dy = make_input(layer, 1, 140), make_input(layer, 1, 140)
    got = results_of(lambda u: layer(u.view(2, 70, -1), seq_idx).view(u.shape), layer, u, dy)
    assert_results(got, exact_results(layer, u, dy, cu_seqlens=bounds_of(lengths, target)), target.dtype)


@on(*EVERYWHERE)
def test_a_nan_stays_in_its_document(target):
    layer = make_layer(target)
    u, seq_idx = make_input(layer, 2, 30), (torch.arange(30, device=target.device) // 10).repeat(2, 1)
    want = layer(u, seq_idx)
    u[:, 15] = torch.nan
    got = layer(u, seq_idx)
    assert got[:, 15:20].isnan().all() and torch.equal(got[seq_idx != 1], want[seq_idx != 1])


@on(*EVERYWHERE)
@pytest.mark.parametrize("with_state", [False, True])
def test_a_great_many_documents(target, with_state):
    layer, bounds = make_layer(target), bounds_of([2] * 50, target)
    u, dy = make_input(layer, 1, 100), make_input(layer, 1, 100)
    seq_idx = (torch.arange(100, device=target.device) // 2).view(2, 50)

    def run(u):
        rows = u.view(2, 50, -1)
        y = layer.forward_with_state(rows, seq_idx=seq_idx)[0] if with_state else layer(rows, seq_idx)
        return y.view(u.shape)

    assert_results(results_of(run, layer, u, dy), exact_results(layer, u, dy, cu_seqlens=bounds), target.dtype)


@on(*EVERYWHERE)
def test_seq_idx_that_repeats_cu_seqlens_keeps_the_initial_states(target):
    layer, bounds = make_layer(target), bounds_of([4, 9], target)
    seq_idx = (torch.arange(13, device=target.device) >= 4).int()[None]
    _, state = layer.forward_with_state(make_input(layer, 2, 20))
    u = make_input(layer, 1, 13)
    got, _ = layer.forward_with_state(u, state, seq_idx=seq_idx, cu_seqlens=bounds)
    assert torch.equal(got, layer.forward_with_state(u, state, cu_seqlens=bounds)[0])


@on(*EVERYWHERE)
@siso_and_mimo
def test_gradients_flow_through_a_state_handed_over(target, rank):
    layer = make_layer(target, rank=rank)
    u, dy = make_input(layer, 2, 40), make_input(layer, 2, 40)

    def in_two_parts(u):
        first, state = layer.forward_with_state(u[:, :23])
        second, state = layer.forward_with_state(u[:, 23:], state)
        assert_state(state, exact_layer(layer, u.detach())[1], target.dtype)
        return torch.cat([first, second], 1)

    assert_results(results_of(in_two_parts, layer, u, dy), exact_results(layer, u, dy), target.dtype)


@on(*EVERYWHERE)
def test_a_loss_on_the_state_alone(target):
    layer = make_layer(target)
    u = make_input(layer, 2, 20).requires_grad_()
    state = layer.forward_with_state(u)[1]
    dssm = torch.randn_like(state.ssm)
    exact_u = u.detach().double().requires_grad_()
    (want,) = torch.autograd.grad(exact_layer(layer, exact_u)[1].ssm, exact_u, dssm.double())
    assert_output(torch.autograd.grad(state.ssm, u, dssm)[0], want, target.dtype)


@on(*EVERYWHERE)
@pytest.mark.parametrize("A_activation", ["heavy_tail", "softplus"])
def test_huge_steps_and_decays(target, A_activation):
    layer = make_layer(target, A_activation=A_activation, rope_fraction=0.0)
    with torch.no_grad():
        layer.in_proj.weight[-3 * layer.nheads :] *= 100
    u, dy = make_input(layer, 2, 20), make_input(layer, 2, 20)
    got = results_of(layer, layer, u, dy)
    assert all(x.isfinite().all() for x in got.values())
    # Here the projection's own rounding moves the result, so both sides start from the same one.
    layer.path = "torch"
    with torch.no_grad():
        projected = layer.in_proj(u)
        layer.double().in_proj.register_forward_hook(lambda *_: projected.double())
        assert_output(got["y"], layer(u.double()), target.dtype)


@on(*KERNELS)
def test_repeatable(target):
    layer = make_layer(target, rank=2, nheads=16)
    u, dy = make_input(layer, 4, 1000), make_input(layer, 4, 1000)
    first = results_of(layer, layer, u, dy)
    for _ in range(20):
        assert_equal(results_of(layer, layer, u, dy), first)


def test_initialisation():
    layer = m3.Mamba3(256, headdim=2, is_mimo=True, is_outproj_norm=True, dt_min=1e-5, dtype=torch.bfloat16)
    steps = F.softplus(layer.dt_bias.detach())
    assert steps.min() == pytest.approx(1e-4, rel=1e-3) and 0.05 < steps.max() <= 0.1
    assert steps.log().median() == pytest.approx(math.log(1e-3), abs=0.7)
    constants = {name: x.unique().item() for name, x in layer.named_parameters() if x.unique().numel() == 1}
    ones = ["B_bias", "C_bias", "mimo_z", "D", "B_norm.weight", "C_norm.weight", "norm.weight"]
    assert constants == {**dict.fromkeys(ones, 1.0), "mimo_x": 0.25, "mimo_o": 0.25}
    assert [name for name, x in layer.named_parameters() if hasattr(x, "_no_weight_decay")] == ["dt_bias", "D"]


def test_a_layer_built_on_the_meta_device_can_be_initialised_later():
    layer = m3.Mamba3(32, is_mimo=True, is_outproj_norm=True, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    for module in (layer.in_proj, layer, layer.B_norm, layer.C_norm, layer.norm, layer.out_proj):
        module.reset_parameters()
    torch.manual_seed(1)
    assert_equal(layer.state_dict(), m3.Mamba3(32, is_mimo=True, is_outproj_norm=True).state_dict())
    assert layer.dt_bias._no_weight_decay


@pytest.mark.parametrize(
    "name, value",
    [
        ("d_state", 15),
        ("d_state", 512),
        ("headdim", 0),
        ("expand", 1.5),
        ("ngroups", 3),
        ("mimo_rank", 9),
        ("rope_fraction", 1.5),
        ("dt_min", 0.0),
        ("chunk_size", 0),
        ("A_activation", "relu"),
        ("path", "triton"),
    ],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}.*expected.*got"):
        m3.Mamba3(64, is_mimo=True, **{name: value})


@on(*EVERYWHERE)
def test_a_wrong_argument_is_named(target):
    layer = make_layer(target)
    u, indices = make_input(layer, 2, 6), torch.zeros(2, 6, dtype=torch.int32, device=target.device)
    for name, call in [
        ("u", lambda: layer(u[0])),
        ("u", lambda: layer(u[..., 1:])),
        ("seq_idx", lambda: layer(u, indices[:, 1:])),
        ("seq_idx", lambda: layer(u, indices.float())),
        ("cu_seqlens", lambda: layer(u, cu_seqlens=indices[0])),
        ("initial_state.angle", lambda: layer.forward_with_state(u, layer.allocate_inference_cache(3))),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
            call()


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", ["in_proj.weight", "dt_bias", "B_norm.weight", "C_bias", "mimo_o", "norm.weight"])
def test_a_misshapen_parameter_is_named(target, name):
    layer = make_layer(target, rank=2, is_outproj_norm=True)
    parameter = layer.get_parameter(name)
    parameter.data = parameter.data[1:]
    with pytest.raises(ValueError, match=f"^{name.removesuffix('.weight')}.*expected"):
        layer(make_input(layer, 1, 4))
