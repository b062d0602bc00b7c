"""`Mamba3` with a cache: prefill and decode equal one longer forward."""

from types import SimpleNamespace

import pytest
import torch
from support import m3, on, siso_and_mimo
from support.layer import EVERYWHERE, assert_output, assert_state, exact_layer, make_input, make_layer


def inference_params():
    return SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})


@pytest.mark.kernels_ci
@on(*EVERYWHERE)
@siso_and_mimo
def test_a_cache_continues_by_any_number_of_tokens(target, rank):
    layer, params = make_layer(target, rank=rank, ngroups=2, is_outproj_norm=True), inference_params()
    u, outputs = make_input(layer, 2, 50), []
    for piece in (u[:, :9], u[:, 9:10], u[:, 10:45], u[:, 45], u[:, 46:]):
        out = layer(piece, inference_params=params)
        assert out.shape == piece.shape
        outputs.append(out.view(2, -1, layer.d_model))
        params.seqlen_offset += outputs[-1].shape[1]
    want, state = exact_layer(layer, u)
    assert_output(torch.cat(outputs, 1), want, target.dtype)
    assert_state(params.key_value_memory_dict[0], state, target.dtype)


@on(*EVERYWHERE)
def test_offset_zero_overwrites_the_cache_with_a_row_per_packed_sequence(target):
    layer, params = make_layer(target), inference_params()
    cache = params.key_value_memory_dict[0] = tuple(x.fill_(torch.nan) for x in layer.allocate_inference_cache(3, 1))
    u, bounds = make_input(layer, 1, 20), torch.tensor([0, 7, 7, 20], device=target.device)
    want, state = exact_layer(layer, u, cu_seqlens=bounds)
    assert_output(layer(u, cu_seqlens=bounds, inference_params=params), want, target.dtype)
    assert_state(cache, state, target.dtype)
    assert not any(part.requires_grad for part in cache)


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    "settings",
    [{}, {"rank": 4, "ngroups": 4}, {"A_activation": "softplus", "A_floor": 0.6}, {"rope_fraction": 0}, {"nheads": 1}],
    ids=["siso", "mimo_groups", "softplus", "no_rotation", "odd_width"],
)
def test_step_takes_a_token_with_or_without_its_axis_or_a_draft(target, settings):
    layer = make_layer(target, **settings)
    u, cache, outputs = make_input(layer, 3, 8), layer.allocate_inference_cache(3, 100), []
    for piece in (u[:, 0], u[:, 1:2], u[:, 2:7], u[:, 7]):
        out, *state = layer.step(piece, *cache)
        assert out.shape == piece.shape and all(part is given for part, given in zip(state, cache))
        outputs.append(out.view(3, -1, layer.d_model))
    want, state = exact_layer(layer, u)
    assert_output(torch.cat(outputs, 1), want, target.dtype)
    assert_state(cache, state, target.dtype)


@on(*EVERYWHERE)
@siso_and_mimo
def test_a_pool_with_fresh_resumed_and_padding_rows(target, rank):
    layer = make_layer(target, rank=rank)
    pool = m3.State(*[part.fill_(torch.nan) for part in layer.allocate_inference_cache(5)])
    first, second, padding = make_input(layer, 1, 21), make_input(layer, 1, 8), make_input(layer, 1, 3)

    def tensor(*values):
        return torch.tensor(values, device=target.device)

    opening = layer.prefill(first[:, :6], pool, slots=tensor(3), has_state=tensor(False))
    packed = layer.prefill(
        torch.cat([second[:, :7], padding, first[:, 6:20]], 1),
        pool,
        slots=tensor(1, -1, 3),
        has_state=tensor(False, True, True),
        cu_seqlens=tensor(0, 7, 10, 24),
    )
    tokens = torch.cat([first[:, 20], padding[:, 0], second[:, 7]])
    last = layer.step(tokens, *pool, slots=tensor(3, -1, 1), out_slots=tensor(3, -1, 4))[0][:, None]

    assert not packed[:, 7:10].any() and not last[1].any()
    for u, pieces, slot in [(first, [opening, packed[:, 10:], last[:1]], 3), (second, [packed[:, :7], last[2:]], 4)]:
        want, state = exact_layer(layer, u)
        assert_output(torch.cat(pieces, 1), want, target.dtype)
        assert_state([part[slot : slot + 1] for part in pool], state, target.dtype)
    assert all(part[[0, 2]].isnan().all() for part in pool)


def test_the_cache_is_laid_out_as_the_official_one():
    layer = m3.Mamba3(64, d_state=32, headdim=16, is_mimo=True, mimo_rank=2, dtype=torch.bfloat16)
    assert [(part.shape, part.dtype) for part in layer.allocate_inference_cache(3, 1000)] == [
        ((3, 8, 8), torch.float32),
        ((3, 8, 16, 32), torch.float32),
        ((3, 2, 8, 32), torch.bfloat16),
        ((3, 8, 16), torch.bfloat16),
    ]
    assert layer.allocate_inference_cache(3, ssm_dtype=torch.bfloat16).ssm.dtype == torch.bfloat16


@on(*EVERYWHERE)
def test_a_mistake_is_named_and_leaves_the_cache_alone(target):
    layer, params = make_layer(target), inference_params()
    cache = params.key_value_memory_dict[0] = layer.allocate_inference_cache(2)
    u, flags = make_input(layer, 2, 17), torch.ones(3, dtype=torch.bool, device=target.device)
    for name, call in [
        ("u", lambda: layer.step(u, *cache)),
        ("u", lambda: layer.step(u[0, 0], *cache)),
        ("state", lambda: layer.step(u[:1, 0], *cache)),
        ("state", lambda: layer.prefill(u[:1], cache)),
        ("state.ssm", lambda: layer.prefill(u, cache._replace(ssm=cache.ssm[..., 2:]))),
        ("has_state", lambda: layer.prefill(u, cache, has_state=flags)),
        ("slots", lambda: layer.prefill(u, cache, slots=flags.int())),
        ("inference_params", lambda: layer(u[[0, 1, 1]], inference_params=params)),
        ("inference_params", lambda: make_layer(target, layer_idx=None)(u, inference_params=params)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            call()
    assert not any(part.any() for part in cache)
