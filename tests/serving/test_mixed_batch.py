"""`mix_projected` and `Mamba3Mixer`: the layer between its projections, on decodes and prompts at once."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import CPU, HOPPER, KERNELS, assert_equal, capture, compile_counting_graphs, m3, on, siso_and_mimo
from support.layer import assert_output, assert_state, exact_layer, make_input, make_layer

ROWS = 9


def indices(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


class Batch:
    """Sequences with a past, which lies in the first rows of a pool. The other rows hold NaN."""

    def __init__(self, target, lengths, rank=None, **settings):
        self.layer = make_layer(target, rank=rank, **settings).requires_grad_(False)
        self.pasts = make_input(self.layer, len(lengths), 3)
        self.pool = self.layer.allocate_inference_cache(ROWS)
        for part in self.pool:
            part.fill_(math.nan)
        rows = indices(target, range(len(lengths)))
        self.layer.prefill(self.pasts, self.pool, slots=rows, has_state=rows < 0)
        self.lengths, self.u = lengths, make_input(self.layer, sum(lengths))
        self.projected = self.layer.in_proj(self.u)

    def check(self, y, sequence, row, is_fresh=False):
        own = self.u.split(self.lengths)[sequence]
        want, state = exact_layer(self.layer, (own if is_fresh else torch.cat([self.pasts[sequence], own]))[None])
        assert_output(self.layer.out_proj(y.split(self.lengths)[sequence]), want[0, -len(own) :], y.dtype)
        assert_state([part[row] for part in self.pool], [part[0] for part in state], y.dtype)

    def bits(self, rows=slice(None)):
        return {name: part[rows].contiguous().view(torch.uint8).clone() for name, part in self.pool._asdict().items()}


def simple_batch(target, **settings):
    batch = Batch(target, [1, 1, 5, 70], **settings)
    return batch, m3.Decodes(indices(target, [0, 1])), m3.Prompts(indices(target, [0, 5, 75]), indices(target, [2, 3]))


@on(CPU, *KERNELS)
@siso_and_mimo
@pytest.mark.parametrize("drafts", [(1, 1, 1), (3, 3, 3), (2, 1, 4)], ids=str)
def test_decodes_prompts_and_padding_in_one_call(target, rank, drafts):
    batch = Batch(target, [*drafts, 70, 9, 4, 2], rank, nheads=6, is_outproj_norm=rank is not None)
    bounds = None if len(set(drafts)) == 1 else indices(target, [0, 2, 3, 7])
    decodes = m3.Decodes(indices(target, [0, -1, 2]), indices(target, [0, 1, 7]), bounds, sum(drafts))
    prompts = m3.Prompts(
        indices(target, [0, 70, 79, 83]),
        indices(target, [3, 4, ROWS]),
        has_state=indices(target, [1, 0, 1]).bool(),
        out_slots=indices(target, [8, 4, 5]),
    )
    before, out = batch.bits([1, 2, 3, 5, 6]), batch.u.new_full((len(batch.u), batch.layer.d_inner), math.nan)
    assert batch.layer.mix_projected(batch.projected, batch.pool, decodes, prompts, out=out) is out
    for sequence, row in [(0, 0), (2, 7), (3, 8), (4, 4)]:
        batch.check(out, sequence, row, is_fresh=sequence == 4)
    assert not any(out.split(batch.lengths)[padding].any() for padding in (1, 5, 6))
    assert_equal(batch.bits([1, 2, 3, 5, 6]), before)


@on(CPU, HOPPER)
def test_either_half_may_be_absent(target):
    batch = Batch(target, [1, 4])
    before = batch.bits()
    assert not batch.layer.mix_projected(batch.projected, batch.pool).any()
    assert batch.layer.mix_projected(batch.projected[:0], batch.pool, m3.Decodes(indices(target, []))).shape[0] == 0
    assert_equal(batch.bits(), before)
    y = batch.layer.mix_projected(batch.projected, batch.pool, m3.Decodes(indices(target, [0])))
    batch.check(y, 0, 0)
    assert not y[1:].any()
    y = batch.layer.mix_projected(
        batch.projected, batch.pool, prompts=m3.Prompts(indices(target, [1, 5]), indices(target, [1]))
    )
    batch.check(y, 1, 1)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("margin", [8, 1], ids=["aligned", "unaligned"])
def test_a_padded_projection_and_an_out_inside_a_larger_buffer(target, margin):
    batch, decodes, prompts = simple_batch(target, nheads=3)
    projected = F.pad(batch.projected, (0, -batch.projected.shape[1] % 8), value=math.nan)
    buffer = batch.u.new_full((len(batch.u), batch.layer.d_inner + 2 * margin), 7)
    y = batch.layer.mix_projected(projected, batch.pool, decodes, prompts, out=buffer[:, margin:-margin])
    for sequence in range(4):
        batch.check(y, sequence, sequence)
    assert (buffer[:, :margin] == 7).all() and (buffer[:, -margin:] == 7).all()


@on(CPU)
def test_scan_dtype_leaves_out_in_float32(target):
    batch, decodes, prompts = simple_batch(target, scan_dtype=torch.bfloat16)
    y = batch.layer.mix_projected(batch.projected, batch.pool, decodes, prompts)
    want = batch.layer(torch.cat([batch.pasts[3], batch.u[7:]])[None])[0, 3:]
    assert y.dtype == torch.float32 and torch.equal(y, y.bfloat16().float())
    assert_output(batch.layer.out_proj(y[7:]), want, torch.bfloat16)


@on(CPU, HOPPER)
def test_compiled(target):
    batch, decodes, prompts = simple_batch(target)
    out = batch.u.new_full((len(batch.u), batch.layer.d_inner), math.nan)
    compile_counting_graphs(batch.layer.mix_projected)[0](batch.projected, batch.pool, decodes, prompts, out=out)
    for sequence in range(4):
        batch.check(out, sequence, sequence)


@on(*KERNELS)
def test_a_graph_is_replayed_with_other_slots_and_bounds(target):
    batch, decodes, prompts = simple_batch(target)
    idle = m3.Decodes(indices(target, [-1, -1])), m3.Prompts(indices(target, [0, 0, 1]), indices(target, [-1, -1]))
    graph, y = capture(lambda: batch.layer.mix_projected(batch.projected, batch.pool, *idle))
    for captured, new in zip((idle[0].slots, *idle[1][:2]), (decodes.slots, *prompts[:2])):
        captured.copy_(new)
    graph.replay()
    for sequence in range(4):
        batch.check(y, sequence, sequence)


@on(HOPPER)
def test_nothing_is_copied(target):
    batch, decodes, prompts = simple_batch(target)
    out = batch.layer.mix_projected(batch.projected, batch.pool, decodes, prompts)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        batch.layer.mix_projected(batch.projected, batch.pool, decodes, prompts, out=out)
    names = {event.name.partition("::")[2] for event in profile.events()}
    assert "layer_prefill" in names and not names & {"copy_", "cat", "zero_", "fill_"}


MISTAKES = {
    "projected: expected shape": lambda c: {"projected": c["projected"][None]},
    "projected: expected dtype": lambda c: {"projected": c["projected"].long()},
    "in_proj: expected": lambda c: {"projected": c["projected"][:, :-9]},
    "state: expected a State": lambda c: {"state": None},
    "state.angle: expected a tensor": lambda c: {"state": (1, 2, 3, 4), "decodes": None, "prompts": None},
    "decodes: expected Decodes": lambda c: {"decodes": c["prompts"]},
    "prompts: expected Prompts": lambda c: {"prompts": c["prompts"].slots},
    "decodes.slots: expected dtype": lambda c: {"decodes": m3.Decodes(c["decodes"].slots.float())},
    "decodes.slots: expected a tensor": lambda c: {"decodes": m3.Decodes([0, 1])},
    "decodes.slots: expected device": lambda c: {"decodes": m3.Decodes(c["decodes"].slots.to("meta"))},
    "a multiple of the 2 slots": lambda c: {"decodes": c["decodes"]._replace(tokens=3)},
    "from 0 to 77 tokens": lambda c: {"decodes": c["decodes"]._replace(tokens=78)},
    "an integer on the host": lambda c: {"decodes": c["decodes"]._replace(tokens=torch.tensor(2))},
    "the packed drafts take": lambda c: {"decodes": c["decodes"]._replace(cu_seqlens=c["prompts"].cu_seqlens)},
    "16": lambda c: {"decodes": c["decodes"]._replace(tokens=34)},
    "slots: expected shape": lambda c: {"prompts": c["prompts"]._replace(slots=c["prompts"].slots[:1])},
    "has_state: expected dtype": lambda c: {"prompts": c["prompts"]._replace(has_state=c["prompts"].slots)},
    "out_slots: expected shape": lambda c: {"prompts": c["prompts"]._replace(out_slots=c["prompts"].slots[None])},
    "out: expected shape": lambda c: {"out": c["out"][1:]},
    "out: expected dtype": lambda c: {"out": c["out"].double()},
    "out: expected memory of its own": lambda c: {"out": c["out"][:1].expand_as(c["out"])},
    "out: expected memory apart": lambda c: {"out": c["projected"][:, : c["out"].shape[1]]},
    "positions: they belong": lambda c: {"decodes": None, "positions": c["decodes"].slots},
    "seed: expected a tensor": lambda c: {"decodes": None, "seed": 3},
    "ring: expected a Ring": lambda c: {"decodes": None, "prompts": None, "ring": c["state"]},
    "ring.entries: expected shape": lambda c: {"decodes": None, "ring": m3.allocate_ring([x[:1] for x in c["state"]])},
}


@on(CPU, HOPPER)
def test_mistakes_are_named_and_leave_the_pool_alone(target):
    batch, decodes, prompts = simple_batch(target)
    call = {"projected": batch.projected, "state": batch.pool, "decodes": decodes, "prompts": prompts}
    call["out"] = batch.layer.mix_projected(**call)  # the step now knows these shapes
    before = batch.bits()
    for message, mistake in MISTAKES.items():
        with pytest.raises((TypeError, ValueError), match=message):
            batch.layer.mix_projected(**{**call, **mistake(call)})
        assert_equal(batch.bits(), before)


def mixer_like(layer, shard):
    names = "d_state", "expand", "headdim", "is_mimo", "mimo_rank", "is_outproj_norm", "path"
    settings = {name: getattr(layer, name) for name in names}
    like = layer.in_proj.weight
    mixer = m3.Mamba3Mixer(
        layer.d_model, shard=shard, ngroups=layer.num_bc_heads, device=like.device, dtype=like.dtype, **settings
    )
    for name, parameter in mixer.named_parameters():
        parameter.data.copy_(mixer.take_shard(name, layer.get_parameter(name)))
    return mixer


@on(CPU, HOPPER)
@pytest.mark.parametrize(("ngroups", "size"), [(1, 1), (1, 3), (4, 2), (2, 4), (3, 2), (4, 3)], ids=str)
def test_the_shards_of_a_mixer_add_up_to_the_layer(target, ngroups, size):
    layer = make_layer(target, nheads=12, rank=2, ngroups=ngroups, is_outproj_norm=True)
    u, total = make_input(layer, 9), 0
    for rank in range(size):
        mixer = mixer_like(layer, (rank, size))
        projected = F.linear(u, mixer.take_shard("in_proj.weight", layer.in_proj.weight))
        assert projected.shape[1] == sum(mixer.projection_widths)
        pool, slots = mixer.allocate_inference_cache(1), indices(target, [0])
        prompt = mixer(projected[:8], pool, prompts=m3.Prompts(indices(target, [0, 8]), slots))
        y = torch.cat([prompt, mixer(projected[8:], pool, m3.Decodes(slots))])
        total = total + F.linear(y.float(), mixer.take_shard("out_proj.weight", layer.out_proj.weight).float())
    assert_output(total, exact_layer(layer, u[None])[0][0], target.dtype)


def test_a_mixer_has_the_layers_names_and_no_projections():
    layer, mixer = (
        m3.Mamba3(64, is_mimo=True, dtype=torch.bfloat16),
        m3.Mamba3Mixer(64, is_mimo=True, dtype=torch.bfloat16),
    )
    want = {name: x for name, x in layer.state_dict().items() if "proj" not in name and name != "dt_bias"}
    assert_equal({name: x for name, x in mixer.state_dict().items() if name != "dt_bias"}, want)
    assert mixer.D._no_weight_decay and mixer.shard_indices("B_norm.weight") is None


def test_a_shard_whose_width_no_expansion_factor_gives():
    mixer = m3.Mamba3Mixer(2688, expand=102 * 64 / 2688 + 1e-9, shard=(1, 2), device="meta")
    assert (mixer.nheads, mixer.d_inner, mixer.D.shape) == (51, 51 * 64, (51,))
    axis, columns = mixer.shard_indices("out_proj.weight")
    assert axis == 1 and columns.tolist() == list(range(51 * 64, 102 * 64))


def test_mistakes_in_a_shard():
    for shard in [(2, 2), (-1, 2), 2, (0.0, 1)]:
        with pytest.raises(ValueError, match="shard: expected integers"):
            m3.Mamba3Mixer(64, shard=shard)
    with pytest.raises(ValueError, match="divides the layer's 2 heads, got 3"):
        m3.Mamba3Mixer(64, shard=(0, 3))
    mixer = m3.Mamba3Mixer(64, shard=(0, 2))
    with pytest.raises(ValueError, match="D: expected the whole layer's 2 on axis 0"):
        mixer.take_shard("D", mixer.D)
    with pytest.raises(ValueError, match="name: expected one of"):
        mixer.take_shard("mixer.D", mixer.D)
    with pytest.raises(TypeError, match="whole: expected a tensor"):
        mixer.take_shard("D", [1.0, 1.0])
