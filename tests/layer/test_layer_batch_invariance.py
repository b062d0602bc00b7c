"""`batch_invariant` on a layer and on a model."""

import pickle

import pytest
import torch
from support import CPU, CUDA_TORCH, HOPPER, KERNELS, m3, on, siso_and_mimo
from support.layer import check_layer, make_input, make_layer


@on(CPU, CUDA_TORCH, *KERNELS)
@siso_and_mimo
def test_alone_and_in_a_pack(target, rank):
    settings = {"A_activation": "softplus", "is_outproj_norm": True} if rank else {}
    # With one term in each of in_proj's sums and no out_proj, the order in which products add does not matter.
    layer = make_layer(target, nheads=3 if rank else 17, rank=rank, d_model=1, **settings)
    layer.out_proj = torch.nn.Identity()
    m3.set_batch_invariant(layer)
    lengths = [3, 150, 1, 37] if target.path == "torch" else [3, 2048, 1, 5000]
    u, bounds = make_input(layer, 1, sum(lengths)), torch.tensor([0, *lengths], device=target.device).cumsum(0)
    with torch.no_grad():
        alone = [layer.forward_with_state(part) for part in u.split(lengths, 1)]
        want, states = torch.cat([y for y, _ in alone], 1), [torch.cat(part) for part in zip(*[s for _, s in alone])]
        pool = layer.allocate_inference_cache(len(lengths))
        numbers = torch.arange(len(lengths), device=target.device).repeat_interleave(bounds.diff())
        assert torch.equal(layer(u, cu_seqlens=bounds), want)
        assert torch.equal(layer(u, seq_idx=numbers[None]), want)
        assert torch.equal(layer.prefill(u, pool, cu_seqlens=bounds), want)
    assert all(map(torch.equal, pool, states))


@on(CPU, HOPPER)
def test_it_is_as_accurate(target):
    check_layer(make_layer(target, rank=2, A_activation="softplus", batch_invariant=True))


def test_a_model_takes_it_from_its_configuration_or_a_call():
    config = {"d_model": 16, "n_layer": 2, "vocab_size": 16, "ssm_cfg": {"d_state": 16, "headdim": 8}}
    model = m3.Mamba3LM({**config, "ssm_cfg": {**config["ssm_cfg"], "batch_invariant": True}})
    assert all(block.mixer.batch_invariant for block in model.backbone.layers)
    m3.set_batch_invariant(model, False)
    assert not any(block.mixer.batch_invariant for block in model.backbone.layers)
    with pytest.raises(ValueError, match="expected a Mamba3 layer"):
        m3.set_batch_invariant(model.lm_head)


def test_a_layer_stored_without_it_has_the_default():
    layer = make_layer(CPU)
    del layer.batch_invariant
    assert pickle.loads(pickle.dumps(layer)).batch_invariant is False


def test_it_is_refused_across_ranks():
    layer = make_layer(CPU, batch_invariant=True)
    layer.context_group = object()
    with pytest.raises(ValueError, match="batch_invariant: a sequence that ranks share"):
        layer(make_input(layer, 1, 4))
