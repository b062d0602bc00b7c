"""Mamba-3 under the alias: the bfloat16 scan, the activation of A, pickles, and the three decode functions."""

import copy
import math
import pickle

import pytest
import torch
from support import CPU, HOPPER, KERNELS, error, m3, make_call, on
from support.bounds import TOLERANCES
from torch import bfloat16, float32

SIZES = {"d_model": 16, "d_state": 16, "headdim": 8}
SISO_ORDER = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "angles", "D", "z")


def test_only_the_aliased_siso_layer_scans_in_bfloat16(mamba_ssm):
    layer, ours, u = mamba_ssm.Mamba3(**SIZES), m3.Mamba3(**SIZES), torch.randn(2, 20, 16)
    ours.load_state_dict(layer.state_dict())
    assert isinstance(layer, m3.Mamba3) and 1e-3 < error(layer(u), ours(u)) < 2e-2
    ours.scan_dtype = bfloat16
    assert torch.equal(layer(u), ours(u))
    assert mamba_ssm.Mamba3(**SIZES, is_mimo=True).scan_dtype is None
    assert mamba_ssm.Mamba3(**SIZES, scan_dtype=float32).scan_dtype == float32


def test_the_activation_is_the_default_of_layers_that_are_built_afterwards(mamba_ssm):
    before = mamba_ssm.Mamba3(**SIZES)
    m3.alias_mamba_ssm("softplus")
    m3.alias_mamba_ssm()
    assert mamba_ssm.Mamba3(**SIZES).A_activation == "softplus"
    others = before, copy.deepcopy(before), m3.Mamba3(**SIZES), mamba_ssm.Mamba3(**SIZES, A_activation="heavy_tail")
    assert {layer.A_activation for layer in others} == {"heavy_tail"}


def test_the_official_model_builds_the_aliased_layer_and_ours_does_not(mamba_ssm):
    m3.alias_mamba_ssm("softplus")
    config = m3.MambaConfig(16, 0, 1, 16, {"layer": "Mamba3", "d_state": 16, "headdim": 8})
    model = mamba_ssm.MambaLMHeadModel(config)
    layer, ours = model.backbone.layers[0].mixer, m3.Mamba3LM(config).backbone.layers[0].mixer
    assert (type(layer), layer.scan_dtype, layer.A_activation) == (mamba_ssm.Mamba3, bfloat16, "softplus")
    assert (type(ours), ours.scan_dtype, ours.A_activation) == (m3.Mamba3, None, "heavy_tail")
    assert m3._model.fingerprint.fingerprint(model) is not None  # or each `generate` would capture a graph again


def test_a_pickle_of_the_official_layer_opens_with_the_defaults(mamba_ssm):
    m3.alias_mamba_ssm("softplus")
    layer, u = mamba_ssm.Mamba3(**SIZES), torch.randn(1, 9, 16)
    stored = copy.deepcopy(layer)
    for ours_alone in ("A_activation", "scan_dtype", "path", "context_group", "rope_fraction", "dt_min", "dt_max"):
        delattr(stored, ours_alone)
    pickled = pickle.dumps(stored, 2)
    renamed = pickled.replace(f"{type(layer).__module__}\n".encode(), b"mamba_ssm.modules.mamba3\n")
    assert renamed != pickled and torch.equal(pickle.loads(renamed)(u), layer(u))


@on(CPU, HOPPER)
@pytest.mark.parametrize("dtype", [float32, torch.float16])
def test_the_siso_op_casts_float32_alone(mamba_ssm, target, dtype):
    call = make_call(target, dtype=dtype, state=True)
    tensors = [call[name].requires_grad_() for name in SISO_ORDER]
    function = mamba_ssm.ops.triton.mamba3.mamba3_siso_combined.mamba3_siso_combined
    y, _, ssm, *_ = function(*tensors, call["initial_state"], return_final_states=True)
    want, state = m3.reference(**call, return_state=True)
    assert y.dtype == (bfloat16 if dtype == float32 else dtype)
    assert error(y, want) < 1e-2 and error(ssm, state.ssm) < 1e-2
    assert error(*[torch.autograd.grad(x.float().sum(), call["k"])[0] for x in (y, want)]) < 2e-2


def token(call, t):
    axes = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}
    return {name: x.select(axes[name], t) if name in axes else x for name, x in call.items()}


def assert_decoded(outputs, state, call, bound):
    want, final = m3.reference(**call, return_state=True)
    assert error(torch.stack(outputs, 1), want) < bound
    assert ((state[0] - final.angle + math.pi) % math.tau - math.pi).abs().max() < 1e-3
    assert all(error(part.reshape(exact.shape), exact) < bound for part, exact in zip(state[1:], final[1:]))


@on(CPU, *KERNELS)
def test_siso_step_returns_a_new_state(mamba_ssm, target):
    call, outputs = make_call(target, seqlen=3, ngroups=2, per_head_angles=True, state=True), []
    angle, ssm, k, v = call["initial_state"]
    state = angle, ssm, k.squeeze(1), v
    kept = [part.clone() for part in state]
    for t in range(3):
        tensors = [token(call, t)[name] for name in SISO_ORDER]
        y, state = mamba_ssm.ops.triton.mamba3.mamba3_siso_step.mamba3_siso_step(*tensors, state)
        outputs.append(y)
    assert all(torch.equal(part.reshape(old.shape), old) for part, old in zip(call["initial_state"], kept))
    assert state[2].shape == k.squeeze(1).shape
    assert_decoded(outputs, state, call, TOLERANCES[target.dtype].output)


@on(CPU, *KERNELS)
@pytest.mark.parametrize(("rank", "is_reduced"), [(1, True), (4, True), (4, False)])
def test_rotating_and_then_stepping_is_the_recurrence(mamba_ssm, target, rank, is_reduced):
    call = make_call(target, seqlen=3, rank=rank, state=True, rotary="interleaved" if rank == 1 else "half")
    call["trap"][0, 0], call["trap"][0, 1] = 200, -200  # after the sigmoid, exactly 1 and 0
    if not is_reduced:
        call = {name: x for name, x in call.items() if name not in ("mimo_o", "mimo_z", "z")}
    (angle, ssm, last_k, last_v), outputs = [part.clone() for part in call["initial_state"]], []
    by_rank = {name: x.transpose(0, 1) for name, x in call.items() if "mimo" in name or "bias" in name}
    functions = mamba_ssm.modules.mamba3
    for t in range(3):
        x = token(call, t)
        q, k, angles = (
            x["q"].expand(last_k.shape),
            x["k"].expand(last_k.shape),
            x["angles"][:, None].expand(angle.shape),
        )
        biases = by_rank["q_bias"], by_rank["k_bias"]
        q, k, angle = functions.apply_rotary_qk_inference_fwd(
            q, k, angle, angles, x["dt"], *biases, rotate_pairwise=rank == 1
        )
        y = q.new_empty(x["v"].shape if is_reduced else (2, rank, *x["v"].shape[1:]))
        before, ssm_out = [part.clone() for part in (last_k, last_v, ssm)], torch.empty_like(ssm) if t == 1 else None
        tensors = ssm, last_k, last_v, x["adt"] / x["dt"], k, q, x["D"], x["v"], x["dt"], x["trap"].float().sigmoid()
        projections = by_rank["mimo_v"], by_rank.get("mimo_o")
        functions.mamba3_step_fn(*tensors, *projections, ssm_out, y, x.get("z"), by_rank.get("mimo_z"))
        assert [torch.equal(*pair) for pair in zip(before, (last_k, last_v, ssm))] == [True, True, t == 1]
        ssm, last_k, last_v = ssm if ssm_out is None else ssm_out, k, x["v"]
        outputs.append(y)
    # Between the two functions q and k are rounded once more.
    assert_decoded(outputs, (angle, ssm, last_k, last_v), call, 2 * TOLERANCES[target.dtype].output)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("conjugate", [False, True])
def test_rotating_in_place(mamba_ssm, target, conjugate):
    q, k = torch.randn(2, 2, 3, 4, 16, device=target.device).to(target.dtype)
    (angle, rate), dt = torch.randn(2, 2, 4, 8, device=target.device), torch.rand(2, 4, device=target.device)
    phase = angle.double() + math.pi * rate.tanh() * dt[..., None]
    turn = torch.polar(torch.ones_like(phase), -phase if conjugate else phase)[:, None]
    want = [
        torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (8, 2))) * turn).flatten(-2) for x in (q, k)
    ]
    function = mamba_ssm.modules.mamba3.apply_rotary_qk_inference_fwd
    results = function(q, k, angle, rate, dt, inplace=True, conjugate=conjugate)
    assert all(result is given for result, given in zip(results, (q, k, angle)))
    assert max(error(q, want[0]), error(k, want[1])) < TOLERANCES[target.dtype].output
    assert ((angle - phase + math.pi) % math.tau - math.pi).abs().max() < 1e-3
