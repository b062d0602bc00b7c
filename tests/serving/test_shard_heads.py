"""Two ranks against one. On a GPU they share the card, which NCCL refuses, so gloo joins them there too."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import BOUNDS, CPU, HOPPER, PORTABLE, assert_equal, compile_counting_graphs, error, m3, on
from support.layer import assert_output, assert_results, exact_layer, exact_results, make_input, make_layer, results_of
from support.model import make_model, random_tokens
from support.ranks import Ranks
from torch import nn


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def sharded(module):
    part = copy.deepcopy(module)
    m3.shard_heads(part, dist.group.WORLD)
    return part


def assert_ranks_agree(x):
    other = x.detach().clone()
    dist.broadcast(other, 0)
    assert torch.equal(x, other)


def check_gradients(target, spec, is_compiled=False):
    layer = make_layer(target, **spec)
    part, u, dy = sharded(layer), make_input(layer, 2, 70), make_input(layer, 2, 70)
    got = results_of(compile_counting_graphs(part)[0] if is_compiled else part, part, u, dy)
    want = exact_results(layer, u, dy)
    want = {name: x if name in ("y", "u") else part.head_shard.take(name, x) for name, x in want.items()}
    assert_results(got, want, target.dtype)
    for common in ("y", "u", "B_norm.weight", "C_norm.weight"):
        assert_ranks_agree(got[common])
    assert_ranks_agree(got["in_proj.weight"][len(got["in_proj.weight"]) - layer.num_rope_angles :])


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize(
    "spec",
    [
        {"nheads": 6},  # in_proj's rows are then unaligned
        {"nheads": 8, "rank": 4, "ngroups": 4, "is_outproj_norm": True},
        {"nheads": 6, "rank": 2, "ngroups": 3},  # both ranks have a head of the middle group
        {"nheads": 2, "rope_fraction": 0},
    ],
    ids=["siso", "whole_groups", "cut_group", "no_angles"],
)
def test_outputs_and_gradients(ranks, target, spec):
    ranks.run(check_gradients, target=target, spec=spec)


def test_compiled(ranks):
    ranks.run(check_gradients, target=CPU, spec={"nheads": 6, "ngroups": 3}, is_compiled=True)


def check_gradient_penalty():
    layer = make_layer(CPU, nheads=6, ngroups=3)
    part, u = sharded(layer), make_input(layer, 1, 9).requires_grad_()
    found = []
    for each in (layer, part):
        (du,) = torch.autograd.grad(each(u).square().sum(), u, create_graph=True)
        found.append(torch.autograd.grad(du.square().sum(), list(each.parameters())))
    for (name, _), want, got in zip(layer.named_parameters(), *found):
        assert error(got, part.head_shard.take(name, want)) < BOUNDS["layer"][CPU.dtype].gradient, name
    with pytest.raises(RuntimeError, match="cannot have a graph"):
        torch.autograd.grad(part(u).sum(), part.in_proj.weight, create_graph=True)


def test_the_gradient_of_the_input_is_differentiable(ranks):
    ranks.run(check_gradient_penalty)


def check_decoding(target):
    layer = make_layer(target, nheads=6, rank=2)
    part, u = sharded(layer), make_input(layer, 2, 9)
    pool = part.allocate_inference_cache(2)
    assert pool.ssm.shape[1] == 3
    out = torch.cat([part.prefill(u[:, :7], pool), part.step(u[:, 7:], *pool)[0]], 1)
    assert_output(out, exact_layer(layer, u)[0], target.dtype)


@on(CPU, HOPPER)
def test_prefill_and_step(ranks, target):
    ranks.run(check_decoding, target=target)


def check_training():
    model = make_model(CPU, rank=2)
    part, tokens = sharded(model), random_tokens(CPU, 2, 2, 12)
    part.backbone.gradient_checkpointing = True
    for _ in range(2):
        norms = []
        for each in (model, part):
            each.zero_grad()
            for batch in tokens:
                each(batch, labels=batch).loss.backward()
            whole_norm = torch.nn.utils.get_total_norm([x.grad for x in each.parameters()])
            norms.append(whole_norm if each is model else m3.sharded_gradient_norm(each))
            torch.nn.utils.clip_grads_with_norm_(each.parameters(), 0.5, norms[-1])
            torch.optim.SGD(each.parameters(), 1.0).step()
        assert norms[0] > 0.5 and error(*norms) < 1e-5
    weights = m3.gather_heads(part)
    assert all(
        error(weights[name], x) < BOUNDS["model"][torch.float32].gradient for name, x in model.state_dict().items()
    )
    assert_ranks_agree(part.lm_head.weight)


def test_training_with_accumulation_checkpointing_and_clipping(ranks):
    ranks.run(check_training)


def check_generation(target):
    model = make_model(target)
    part, prompts = sharded(model), random_tokens(target, 2, 5)
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True}
    want = model.generate(prompts, **settings)
    got = part.generate(prompts, **settings, teacher_outputs=want.sequences)
    assert error(torch.stack(got.scores), torch.stack(want.scores)) < BOUNDS["model"][target.dtype].output
    torch.manual_seed(dist.get_rank())
    for generator in (None, torch.Generator(target.device).manual_seed(dist.get_rank())):
        assert_ranks_agree(part.generate(prompts, max_new_tokens=6, top_k=0, generator=generator))


@on(CPU, HOPPER)
def test_ranks_with_different_seeds_generate_the_same_tokens(ranks, target):
    ranks.run(check_generation, target=target)


def check_graph_over_nccl(target):
    model, prompts = make_model(target), random_tokens(target, 2, 5)
    alone = dist.new_subgroups(1, backend="nccl")[0]
    m3.shard_heads(model, alone)
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        got = model.generate(prompts, max_new_tokens=6)
    assert replay.call_count >= 5
    replay.reset_mock()
    assert torch.equal(got, model.generate(prompts, max_new_tokens=6, cg=False))


@on(HOPPER)
def test_generate_captures_its_sums_over_nccl(ranks, target):
    """Each rank is a group of its own."""
    ranks.run(check_graph_over_nccl, target=target)


def check_saving(folder):
    import torch.distributed.checkpoint as distributed_checkpoint  # slow to import

    model = make_model(CPU, ssm_cfg={"layer": "Mamba3", "d_state": 16, "headdim": 4, "A_activation": "softplus"})
    part = sharded(model)
    with pytest.raises(ValueError, match="only this rank's heads"):
        part.save_pretrained(folder)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(part)
    whole, own = m3.gather_heads(part), copy.deepcopy(part.state_dict())
    assert_equal(whole, model.state_dict())
    if dist.get_rank() == 0:
        part.save_pretrained(folder, whole)
    dist.barrier()
    loaded = m3.Mamba3LM.from_pretrained(folder)
    assert_equal(loaded.state_dict(), whole)
    assert loaded.backbone.layers[1].mixer.A_activation == "softplus"

    with pytest.raises(distributed_checkpoint.CheckpointException, match="only one rank's heads"):
        distributed_checkpoint.save(part.state_dict(), checkpoint_id=folder / "distributed")
    torch.save(part.state_dict(), file := folder / f"rank{dist.get_rank()}.pt")
    for weights in (whole, own, torch.load(file, weights_only=True)):
        other = m3.Mamba3LM(model.config, device="meta")
        m3.shard_heads(other, dist.group.WORLD)
        assert other.backbone.layers[0].mixer.dt_bias._no_weight_decay
        other.to_empty(device="cpu").load_state_dict(weights)
        assert_equal(other.state_dict(), own)
    assert_equal(copy.deepcopy(part).state_dict(), own)
    both = [None, None]
    dist.all_gather_object(both, dict(own))
    with pytest.raises(ValueError, match=f"holds the heads of rank {1 - dist.get_rank()} of 2"):
        part.load_state_dict(both[1 - dist.get_rank()])
    with pytest.raises(ValueError, match="expected the whole layer's"):
        part.load_state_dict({name: x for name, x in own.items() if "head_shard" not in name})
    with pytest.raises(RuntimeError, match="head_shard"):
        model.load_state_dict(own)


def test_saving_and_loading(ranks, tmp_path):
    ranks.run(check_saving, folder=tmp_path)


def check_reset():
    model = make_model(CPU, rank=2)
    part = sharded(model)
    for each in (model, part):
        torch.manual_seed(1)
        each.reset_parameters()
    assert_equal(m3.gather_heads(part), model.state_dict())


def test_a_seed_gives_the_weights_of_the_whole_model(ranks):
    ranks.run(check_reset)


def check_mistakes():
    world, layers = dist.group.WORLD, nn.ModuleList([make_layer(CPU, nheads=2), make_layer(CPU, nheads=3)])
    with pytest.raises(TypeError, match="expected a ProcessGroup"):
        m3.shard_heads(layers, None)
    with pytest.raises(ValueError, match="found none"):
        m3.shard_heads(nn.Linear(1, 1), world)
    with pytest.raises(ValueError, match="divides the layer's 3 heads, got 2"):
        m3.shard_heads(layers, world)
    layers[1] = make_layer(CPU, nheads=2)
    layers[1].D = layers[0].D
    with pytest.raises(ValueError, match="1: its D is tied"):
        m3.shard_heads(layers, world)
    layers[1].D, layers[1].gate = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="no rule for sharding its gate"):
        m3.shard_heads(layers, world)
    layers[1].out_proj = nn.Sequential(layers[1].out_proj)
    with pytest.raises(ValueError, match="projections that are plain"):
        m3.shard_heads(layers, world)
    assert layers[0].nheads == 2 and layers[0].D.shape == (2,)

    part = sharded(layers[0])
    with pytest.raises(ValueError, match="sharded already"):
        m3.shard_heads(part, world)
    with pytest.raises(ValueError, match="both the heads and the sequence"):
        m3.set_context_group(part, world)
    part.out_proj = nn.Sequential(part.out_proj)
    with pytest.raises(ValueError, match="out_proj: it was wrapped"):
        part(make_input(part, 1, 2))
    torch.manual_seed(dist.get_rank())
    with pytest.warns(UserWarning, match="hold different weights"):
        sharded(make_layer(CPU))


def test_mistakes(ranks):
    ranks.run(check_mistakes)
