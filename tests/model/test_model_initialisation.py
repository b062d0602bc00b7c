"""Initial weights, by the constructor and by each way from the meta device."""

import copy
import pickle

import pytest
import torch
from support import CPU, assert_equal, m3
from support.model import make_config, random_tokens
from support.ranks import Ranks
from torch import nn

SETTINGS = {"initializer_range": 0.05}
tied_and_not = pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])


def build(is_tied, device=None):
    config = make_config(CPU, 2, d_model=64, n_layer=4, tie_embeddings=is_tied, rms_norm=False)
    return m3.Mamba3LM(config, SETTINGS, device)


def spoil(module):
    """As `to_empty` may."""
    for parameter in module.parameters(recurse=False):
        parameter.data.fill_(torch.nan)


def emptied(model):
    return model.to_empty(device="cpu").apply(spoil)


def reset_each(modules):
    for module in modules:
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def parents_first(model):
    reset_each(emptied(model).modules())


def children_first(model):
    reset_each(reversed(list(emptied(model).modules())))


def as_fsdp_does(model):
    """Breadth first, one module at a time, and only those that have parameters of their own."""
    queue = [model]
    for module in queue:
        queue += module.children()
        if list(module.parameters(recurse=False)):
            spoil(module.to_empty(device="cpu", recurse=False))
            module.reset_parameters()


def twice(model):
    emptied(model).reset_parameters()
    model.reset_parameters()


def inside_another_module(model):
    reset_each(list(emptied(nn.Sequential(model)).modules())[2:])


@tied_and_not
@pytest.mark.parametrize("recipe", [parents_first, children_first, as_fsdp_does, twice, inside_another_module])
def test_a_model_from_the_meta_device_is_the_constructors(recipe, is_tied):
    model, wanted = copy.deepcopy(build(is_tied, "meta")), build(is_tied)
    recipe(model)
    assert (model.lm_head.weight is model.backbone.embedding.weight) == is_tied
    for (name, found), like in zip(model.named_parameters(), wanted.parameters()):
        if name.endswith("dt_bias"):
            assert found._no_weight_decay and -7 < found.min() <= found.max() < -2
        else:
            assert found.square().mean().item() == pytest.approx(like.square().mean().item(), rel=0.15), name


@tied_and_not
def test_a_seed_gives_the_same_weights_either_way(is_tied):
    model = emptied(build(is_tied, "meta"))
    assert (model.lm_head.weight is model.backbone.embedding.weight) == is_tied
    torch.manual_seed(3)
    model.reset_parameters()
    torch.manual_seed(3)
    assert_equal(model.state_dict(), build(is_tied).state_dict())


@pytest.mark.parametrize("is_tied, sums", [(True, [0.5097, -2.6822, 0.5097]), (False, [-1.267, -2.6822, 0.3705])])
def test_a_seed_gives_the_weights_of_the_first_release(is_tied, sums):
    torch.manual_seed(3)
    model = build(is_tied)
    names = "backbone.embedding.weight", "backbone.layers.3.mixer.out_proj.weight", "lm_head.weight"
    assert [model.get_parameter(name).double().sum().item() for name in names] == pytest.approx(sums, abs=1e-3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_resets_its_own_weights(duplicate):
    model = build(True)
    before, other = copy.deepcopy(model.state_dict()), duplicate(model)
    reset_each(list(other.modules())[1:])
    assert_equal(model.state_dict(), before)
    assert other.lm_head.weight is other.backbone.embedding.weight
    assert not torch.equal(other.lm_head.weight, model.lm_head.weight)


def shard_then_initialise(wrapper):
    from torch.distributed import fsdp  # slow to import
    from torch.distributed.device_mesh import init_device_mesh

    model, tokens = build(True, "meta"), random_tokens(CPU, 2, 9)
    if wrapper == "fsdp":
        wrapped = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        mesh = init_device_mesh("cpu", (1,))
        for module in (*model.backbone.layers, model):
            wrapped = fsdp.fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu").reset_parameters()
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert wrapped(tokens).logits.std().item() == pytest.approx(build(True)(tokens).logits.std().item(), rel=0.2)


@pytest.mark.parametrize("wrapper", ["fsdp", "fsdp2"])
def test_a_sharded_model_starts_from_the_meta_device(wrapper, tmp_path):
    ranks = Ranks(1, tmp_path)
    try:
        ranks.run(shard_then_initialise, wrapper=wrapper)
    finally:
        ranks.close()


def test_the_modules_keep_their_exact_types():
    model = build(True)
    assert type(model.backbone.embedding) is nn.Embedding
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {nn.Linear}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"range": 1}, "unsupported range; the keys are"),
        ({"initializer_range": -1}, "at least 0"),
        (0.02, "dictionary"),
    ],
)
def test_a_bad_initializer_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=f"^initializer_cfg: .*{message}"):
        m3.Mamba3LM(make_config(CPU), settings)
