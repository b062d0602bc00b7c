"""Several processes against one. On a GPU they share the card, which NCCL refuses, so gloo joins them there too."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import (
    BOUNDS,
    CPU,
    HOPPER,
    KERNELS,
    PORTABLE_FLOAT32,
    TOKEN_AXIS,
    assert_close,
    assert_equal,
    error,
    exact,
    exact_gradients,
    gradients,
    m3,
    make_call,
    named_state,
    on,
    outputs,
    random_cotangents,
    siso_and_mimo,
    tensors_of,
    tokens,
    with_tensors,
    without,
)
from support.model import make_model, random_tokens
from support.ranks import Ranks
from torch.utils.checkpoint import checkpoint

WORLD = 4
EXACT_CPU = CPU._replace(dtype=torch.float64)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(WORLD, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
    group_of.cache_clear()
    crossing_group.cache_clear()


@functools.cache
def group_of(size):
    """The world cut into groups of `size`, so that a rank in its group is not its rank in the world."""
    return dist.new_subgroups(size)[0]


def my_span(sizes):
    bounds = [0, *itertools.accumulate(sizes)]
    rank = dist.get_rank(group_of(len(sizes)))
    return slice(bounds[rank], bounds[rank + 1])


def assemble(named, sizes):
    """Every rank's part of each result: slices side by side, and parameters' gradients summed."""
    whole = {}
    for name, x in named.items():
        if name in TOKEN_AXIS:
            shape = list(x.shape)
            shape[TOKEN_AXIS[name]] = sum(sizes)
            whole[name] = x.new_zeros(shape, dtype=torch.float64)
            tokens({name: whole[name]}, my_span(sizes))[name].copy_(x)
        else:
            whole[name] = x.double().contiguous()
        dist.all_reduce(whole[name], group=group_of(len(sizes)))
    return whole


def across_ranks(target, sizes):
    return functools.partial(m3.context_parallel, group=group_of(len(sizes)), path=target.path)


def compare_slices(target, sizes, wanted=None, checkpointed=False, as_index=False, **case):
    call = make_call(target, seqlen=sum(sizes), **case)
    dy = random_cotangents(target, call, return_state=False)
    mine, forward = tokens(call, my_span(sizes)), across_ranks(target, sizes)
    if as_index:
        index = torch.repeat_interleave(call["cu_seqlens"].diff()).unsqueeze(0)
        mine = {**without(mine, "cu_seqlens"), "seq_idx": index[:, my_span(sizes)]}
    if checkpointed:
        forward = functools.partial(checkpoint, forward, use_reentrant=False)
    y = assemble(outputs(forward, mine, return_state=False), sizes)
    found = assemble(gradients(forward, mine, tokens(dy, my_span(sizes)), wanted), sizes)
    assert_close(y, outputs(exact, call, return_state=False), target.dtype)
    assert_close(found, exact_gradients(call, dy, wanted), target.dtype)


@on(CPU, *KERNELS)
@siso_and_mimo
def test_two_ranks_equal_one(ranks, target, rank):
    ranks.run(compare_slices, target=target, sizes=(70, 45), rank=rank)


@on(EXACT_CPU, HOPPER, PORTABLE_FLOAT32)
@pytest.mark.parametrize(
    "case",
    [
        {"sizes": (9, 1, 70, 5), "rank": 2, "ngroups": 2, "per_head_angles": True},
        {"sizes": (0, 20, 0, 21)},
        {"sizes": (20, 0, 21, 0), "rank": 2, "options": ("angles", "mimo_v")},
        {"sizes": (20, 21, 22, 23), "options": ()},
        {"sizes": (41,)},
        {"sizes": (20, 21), "wanted": ["dt"]},
        {"sizes": (20, 21), "checkpointed": True},
    ],
    ids=["uneven", "empty-first", "empty-last", "bare", "alone", "one-gradient", "checkpointed"],
)
def test_slices_equal_the_whole(ranks, target, case):
    ranks.run(compare_slices, target=target, **case)


@on(EXACT_CPU, HOPPER, PORTABLE_FLOAT32)
@pytest.mark.parametrize("as_index", [False, True], ids=["cu_seqlens", "seq_idx"])
@pytest.mark.parametrize("sizes", [(20, 10, 10, 40), (13, 0, 50, 17)])
def test_documents_stay_apart(ranks, target, sizes, as_index):
    ranks.run(compare_slices, target=target, sizes=sizes, lengths=[7, 0, 13, 30, 1, 29], as_index=as_index)


def compare_padded_bounds():
    sizes, call = (20, 20), make_call(EXACT_CPU, batch=1, seqlen=40)
    call["cu_seqlens"] = torch.tensor([3, 11, 33, 33])
    y = assemble({"y": across_ranks(CPU, sizes)(**tokens(call, my_span(sizes)))}, sizes)
    assert_close(y, {"y": exact(**call)}, torch.float64)


def test_tokens_outside_the_bounds_give_zero(ranks):
    ranks.run(compare_padded_bounds)


def compare_states(target, rank):
    """The loss reads the state after every slice."""
    sizes = (30, 11, 12, 20)
    call, span = make_call(target, seqlen=sum(sizes), rank=rank, state=True), my_span(sizes)
    dy = random_cotangents(target, call, return_state=False)
    dstates = [without(random_cotangents(target, call), "y") for _ in sizes]
    forward, mine = across_ranks(target, sizes), tokens(call, span)
    _, state = forward(**mine, return_state=True)
    found = assemble(gradients(forward, mine, {**tokens(dy, span), **dstates[dist.get_rank()]}), sizes)

    leaves = {name: x.double().requires_grad_() for name, x in tensors_of(call).items()}
    exact_call = with_tensors(call, leaves)
    loss = (exact(**exact_call) * dy["y"]).sum()
    for end, dstate in zip(itertools.accumulate(sizes), dstates):
        after = without(outputs(exact, tokens(exact_call, slice(0, end))), "y")
        loss = loss + sum((after[name] * dstate[name]).sum() for name in after)
        if end == span.stop:
            assert_close(named_state("state", state), after, target.dtype)
    assert_close(found, dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())))), target.dtype)


@on(EXACT_CPU, HOPPER, PORTABLE_FLOAT32)
@siso_and_mimo
def test_states_enter_and_leave(ranks, target, rank):
    ranks.run(compare_states, target=target, rank=rank)


def count_messages():
    def messages(seqlen):
        call = make_call(CPU, seqlen=seqlen)
        dy = random_cotangents(CPU, call, return_state=False)
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
            gradients(m3.context_parallel, call, dy)
        return [each.args[1].numel() for each in gather.call_args_list]

    _, state = m3.forward(**make_call(CPU), return_state=True)
    state_size = sum(part.numel() for part in state)
    assert messages(5) == messages(150) == [state_size + 2 * state.v[:, :, 0].numel() + 1, state_size]


def test_one_state_crosses_in_each_direction(ranks):
    ranks.run(count_messages)


def test_mistakes_are_named_before_any_collective():
    call = make_call(CPU, batch=1)
    with (
        mock.patch.object(dist, "is_initialized", lambda: False),
        pytest.raises(RuntimeError, match="init_process_group"),
    ):
        m3.context_parallel(**call)
    with pytest.raises(ValueError, match="seq_idx: expected shape"):
        m3.context_parallel(**call, seq_idx=torch.zeros(1, 3, dtype=torch.int32))
    with pytest.raises(ValueError, match="return_state"):
        m3.context_parallel(**call, cu_seqlens=torch.tensor([0, 70]), return_state=True)


def compare_training(target, wrapper, split, rank=None, packed=False):
    """Two ranks share a batch by rows or by tokens. Their averaged gradients are those of one process."""
    model, group = make_model(target, rank, tie_embeddings=True), group_of(2)
    single = copy.deepcopy(model if wrapper == "ddp" else model.to(target.dtype))
    inputs, labels = random_tokens(target, 2, 2, 90)
    extras = {"seq_idx": torch.arange(90, device=target.device).expand(2, -1) // 35} if packed else {}

    def loss(model, index=()):
        logits = model(inputs[index], **{name: x[index] for name, x in extras.items()}).logits
        return F.cross_entropy(logits.float().flatten(0, 1), labels[index].flatten())

    if split == "tokens":
        m3.set_context_group(model, group)
        model.backbone.gradient_checkpointing = True
    wrapped = wrap(model, wrapper, group, target)
    for _ in range(2):  # DDP finds a parameter without a gradient only at the next step
        wrapped.zero_grad()
        loss(wrapped, (slice(None), my_span((45, 45))) if split == "tokens" else (my_span((1, 1)),)).backward()

    loss(single).backward()
    assert_same_gradients(model, single, wrapper, group, target)


def wrap(model, wrapper, group, target):
    if wrapper == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    from torch.distributed.device_mesh import DeviceMesh  # slow to import
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # FSDP2 wants parameters of one dtype. This is the recipe of docs/training.md.
    policy = MixedPrecisionPolicy(target.dtype, torch.float32, cast_forward_inputs=False)
    mesh, model = DeviceMesh.from_group(group, target.device), model.float()
    for module in (*model.backbone.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def assert_same_gradients(model, single, wrapper, group, target):
    bound = BOUNDS["model"][target.dtype].gradient
    for (name, found), wanted in zip(model.named_parameters(), single.parameters()):
        whole = found.grad if wrapper == "ddp" else unsharded(found.grad, group)
        assert error(whole, wanted.grad) < bound, name


def compare_losses(target, wrapper, sizes, marks):
    """The slices have unequally many labels, and a document ends at a slice's end, or spans it."""
    model, group = make_model(target, tie_embeddings=True), group_of(len(sizes))
    single = copy.deepcopy(model if wrapper == "ddp" else model.to(target.dtype))
    ids = random_tokens(target, 1, sum(sizes))
    bounds = torch.tensor([0, 20, 31, 60], device=target.device)
    index = torch.bucketize(torch.arange(60, device=target.device), bounds, right=True)[None]
    whole = {"input_ids": ids, "labels": torch.where(ids % 3 == 0, -100, ids)}
    whole.update({"seq_idx": {"seq_idx": index}, "cu_seqlens": {"cu_seqlens": bounds}, None: {}}[marks])
    m3.set_context_group(model, group)
    wrapped = wrap(model, wrapper, group, target)
    out = wrapped(**{name: x if x is bounds else x[:, my_span(sizes)] for name, x in whole.items()})
    want = single(**whole).loss
    torch.autograd.backward([out.loss, want])
    assert error(out.loss, want) < BOUNDS["model"][target.dtype].output
    assert_same_gradients(model, single, wrapper, group, target)


@on(CPU, HOPPER)
@pytest.mark.parametrize(
    ("wrapper", "sizes", "marks"),
    [("ddp", (20, 0, 25, 15), "cu_seqlens"), ("ddp", (25, 35), None), ("fsdp2", (20, 40), "seq_idx")],
    ids=str,
)
def test_labels_across_ranks(ranks, target, wrapper, sizes, marks):
    ranks.run(compare_losses, target=target, wrapper=wrapper, sizes=sizes, marks=marks)


def train_on_hidden_states():
    model, group = make_model(CPU, tie_embeddings=True), group_of(2)
    single, ids = copy.deepcopy(model), random_tokens(CPU, 2, 9)
    for module in (wrap(model, "fsdp2", group, CPU), single):
        out = module(ids, labels=ids, output_hidden_states=True)
        (out.loss + out.last_hidden_state[..., 0].sum() + out.hidden_states[1].sum()).backward()
    assert_same_gradients(model, single, "fsdp2", group, CPU)


def test_hidden_states_under_fsdp2(ranks):
    ranks.run(train_on_hidden_states)


def unsharded(x, group):
    shards = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, x.to_local().cpu(), group)
    return torch.cat(shards).to(x.device)


@on(CPU, CPU._replace(dtype=torch.bfloat16), HOPPER)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    "case",
    [{"split": "rows", "rank": 4}, {"split": "tokens"}, {"split": "tokens", "rank": 4, "packed": True}],
    ids=["rows", "tokens", "documents"],
)
def test_wrapped_model_equals_one_process(ranks, target, wrapper, case):
    ranks.run(compare_training, target=target, wrapper=wrapper, **case)


def save_sharded(folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = make_model(CPU, tie_embeddings=True)
    wanted = copy.deepcopy(model.state_dict())
    fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))
    with pytest.raises(ValueError, match="DTensor, not a whole"):
        model.save_pretrained(folder)
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder, weights)
        assert_equal(m3.Mamba3LM.from_pretrained(folder).state_dict(), wanted)


def test_sharded_model_saves_from_its_full_state_dict(ranks, tmp_path):
    ranks.run(save_sharded, folder=tmp_path)


def switch_group():
    model, prompts = make_model(CPU), random_tokens(CPU, 1, 5)
    alone = model.generate(prompts, 8)
    m3.set_context_group(model, dist.group.WORLD)
    with pytest.raises(ValueError, match="set_context_group"):
        model.generate(prompts, 8)
    m3.set_context_group(model, None)
    assert torch.equal(model.generate(prompts, 8), alone)
    with pytest.raises(ValueError, match="found none"):
        m3.set_context_group(model.lm_head, dist.group.WORLD)


def test_generation_needs_the_group_switched_off(ranks):
    ranks.run(switch_group)


@functools.cache
def crossing_group():
    """The ranks that have one place in the groups of `group_of(2)`."""
    return dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]


def train_with_sharded_heads(wrapper, split):
    model, ids = make_model(CPU, rank=2), random_tokens(CPU, 2, 12)
    single = copy.deepcopy(model)
    m3.shard_heads(model, crossing_group())
    if split == "tokens":
        m3.set_context_group(model, group_of(2))
    own = ids[:, my_span((5, 7))] if split == "tokens" else ids[my_span((1, 1))]
    for module, tokens_seen in ((wrap(model, wrapper, group_of(2), CPU), own), (single, ids)):
        module(tokens_seen, labels=tokens_seen).loss.backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.copy_(parameter.grad)
    gradients_found = m3.gather_heads(model)
    for name, wanted in single.state_dict().items():
        assert error(gradients_found[name], wanted) < BOUNDS["model"][CPU.dtype].gradient, name


@pytest.mark.parametrize(("wrapper", "split"), [("ddp", "rows"), ("fsdp", "rows"), ("ddp", "tokens")])
def test_sharded_heads_cross_the_other_kinds_of_parallelism(ranks, wrapper, split):
    ranks.run(train_with_sharded_heads, wrapper=wrapper, split=split)
