"""Every kind of launch of Mamba-3: the scan on both paths, the step and the layer."""

import torch
from support import HOPPER, PORTABLE, explicit_gradients, m3, make_call, map_tensors, random_cotangents, without
from support.cases import RAGGED, strided_call
from support.family import misaligned
from torch import nn

from .case import Case

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

WHOLE = [
    {"seqlen": 1},
    {"batch": 1, "seqlen": 330, "nheads": 2, "state": True, "num_angles": 5},  # once round every ring, and more
    {"batch": 1, "seqlen": 65, "rank": 4, "ngroups": 2, "options": ()},
    {"batch": 1, "seqlen": 50, "nheads": 2, "rank": 8, "headdim": 128, "norm": True, "state": True, "num_angles": 40},
    {"batch": 1, "seqlen": 150, "nheads": 3, "per_head_angles": True},
    {"lengths": RAGGED, "nheads": 1, "rank": 2, "d_state": 64, "dtype": F16, "state": True, "side_dtype": F32},
    {"lengths": RAGGED, "nheads": 1, "headdim": 128, "norm": True, "per_channel_skip": True},
]
SPLIT = [
    {"batch": 1, "seqlen": 1100, "nheads": 1, "state": True},
    {"lengths": (220, 0, 17, 80), "nheads": 1, "rank": 4, "state": True, "headdim": 128},
]
ODD_SIZES = [
    {"seqlen": 70, "nheads": 2, "headdim": 1, "d_state": 2, "dtype": F32, "state": True},
    {"seqlen": 50, "nheads": 2, "rank": 3, "headdim": 33, "d_state": 18, "state": True},
    {"lengths": (30, 0, 5), "nheads": 1, "rank": 7, "headdim": 130, "d_state": 190, "num_angles": 95, "norm": True},
    {"batch": 1, "seqlen": 150, "nheads": 1, "rank": 5, "headdim": 70, "dtype": F32, "state": True},
    {"lengths": (30, 0, 5), "nheads": 1, "rank": 5, "headdim": 132, "d_state": 74, "dtype": F16, "norm": True},
    {"batch": 1, "seqlen": 600, "nheads": 1, "d_state": 144, "state": True},
]
HOPPER_ONLY = [
    {"seqlen": 50, "nheads": 2, "rank": 3, "headdim": 33, "d_state": 18, "state": True},
    {"lengths": (30, 0, 5), "nheads": 1, "rank": 5, "headdim": 72, "d_state": 80, "state": True, "norm": True},
    {"lengths": (3, 1, 0, 2, 5, 4100), "nheads": 1, "d_state": 64, "state": True},  # the short ones share a block
]
# These fill an H100, for squashed angles, a relay and two portions of heads. That is too much work for the
# tools that check a block from inside.
CROWDED = {"nheads": 45, "rank": 8, "d_state": 64, "state": True}
FULL_CARD = {
    "hopper": [
        {"batch": 2, "seqlen": 1601, "nheads": 64, "d_state": 64, "num_angles": 19},
        {**CROWDED, "batch": 3, "seqlen": 160},
        {**CROWDED, "batch": 3, "seqlen": 260},
    ],
    "portable": [{**CROWDED, "batch": 6, "seqlen": 130}],
}


def target_on(device, path):
    target = HOPPER if path == "hopper" else PORTABLE
    return target if device == "cuda" else target._replace(device=device, path="torch")


def run_scan(target, call):
    cotangents = random_cotangents(target, call)
    if target.path == "hopper":  # the shared edges kernel would add this to dv, whose TMA stores initcheck cannot see
        del cotangents["state.v"]
    explicit_gradients(target.backward, call, cotangents)
    if state := call.get("initial_state"):
        slots = torch.arange(len(state.ssm), device=target.device) * 2 - 1  # from before the pool to past it
        slots[0] = -1 if len(slots) > 1 else 0
        m3.prefill(**without(call, "initial_state"), state=state, slots=slots, path=target.path)


def scan(device, path, **spec):
    target = target_on(device, path)
    run_scan(target, make_call(target, **spec))


def strided_scan(device, path, layout):
    target = target_on(device, path)
    run_scan(target, strided_call(target, layout, 2))


def scan_with_bad_bounds(device, path, bounds):
    target = target_on(device, path)
    call = make_call(target, lengths=(150,) * 3, nheads=1, rank=4, state=True)
    run_scan(target, {**call, "cu_seqlens": torch.tensor(bounds, device=device)})


def scan_cases(path):
    specs = WHOLE + SPLIT
    if path == "portable":  # whose default sizes are padded
        specs += [{"headdim": HOPPER.headdim, "d_state": HOPPER.d_state, **spec} for spec in specs] + ODD_SIZES
    else:
        specs += HOPPER_ONLY
    for spec in specs:
        yield Case(scan, {"path": path, **spec})
    for layout in ("aligned_projection", "odd_offset"):
        yield Case(strided_scan, {"path": path, "layout": layout})
    # They leave outputs unwritten, and may write one twice.
    for bounds in ([5, 300, 30, 10**6], [-7, 450, 450, 0], [450, 0, 450, 3]):
        yield Case(scan_with_bad_bounds, {"path": path, "bounds": bounds}, ("memcheck",))
    for spec in FULL_CARD[path]:
        yield Case(scan, {"path": path, **spec}, ("initcheck", "memcheck"))


def step(device, seqlen, is_aligned=True, headdim=64, d_state=128, **spec):
    target = target_on(device, "portable")
    call = make_call(target, batch=3, nheads=2, seqlen=seqlen, headdim=headdim, d_state=d_state, state=True, **spec)
    call = call if is_aligned else map_tensors(misaligned, call)
    call.update(state=call.pop("initial_state"), slots=torch.tensor([2, -1, 0], device=device), path=target.path)
    m3.step(**call)
    out_slots = torch.full((3, seqlen), -1, device=device)
    out_slots[0, 0], out_slots[2, -1] = 1, 0
    m3.step(**call, out_slots=out_slots, seed=torch.tensor(5, device=device))


def packed_step(device, bounds, **spec):
    target = target_on(device, "portable")
    call = make_call(target, lengths=(10, 10, 10), nheads=2, headdim=64, d_state=128, state=True, **spec)
    call.update(state=call.pop("initial_state"), cu_seqlens=torch.tensor(bounds, device=device), path=target.path)
    m3.step(**call, out_slots=torch.tensor([0, -1, 2], device=device), seed=torch.arange(3, device=device)[:, None])
    m3.step(**call, out_slots=torch.tensor([[-1, 0, -1], [1, -1, -1], [-1, -1, 2]], device=device))


STEP = [
    Case(packed_step, {"bounds": [1, 4, 4, 13], "ssm_dtype": BF16}),
    Case(packed_step, {"bounds": [0, 2, 27, 30], "rank": 4, "norm": True, "dtype": F32}),
    Case(packed_step, {"bounds": [25, 10**6, -3, 2]}, ("memcheck",)),
    *(
        Case(step, {"seqlen": seqlen, "rank": rank, "ssm_dtype": ssm_dtype})
        for seqlen in (1, 6)
        for rank in (None, 4)
        for ssm_dtype in (F32, BF16)
    ),
    Case(step, {"seqlen": 16, "rank": 4, "norm": True, "dtype": F16, "per_head_angles": True}),
    Case(step, {"seqlen": 1, "headdim": 1, "d_state": 2, "num_angles": 1}),
    Case(step, {"seqlen": 3, "rank": 3, "headdim": 33, "d_state": 130, "norm": True, "is_aligned": False}),
    Case(step, {"seqlen": 2, "rank": 8, "headdim": 256, "d_state": 256, "num_angles": 128, "norm": True, "dtype": F32}),
]


def layer(device, nheads=2, headdim=64, dtype=BF16, **settings):
    """Without its projections, whose kernels are not ours."""
    path = target_on(device, "portable").path
    mixer = m3.Mamba3(nheads * headdim, expand=1, headdim=headdim, device=device, dtype=dtype, path=path, **settings)
    mixer.d_model = mixer.in_proj.out_features
    mixer.in_proj = mixer.out_proj = nn.Identity()
    projected = torch.randn(2, 37, mixer.d_model, device=device, dtype=dtype, requires_grad=True)
    y = mixer(projected)
    y.backward(torch.randn_like(y))
    state = mixer.allocate_inference_cache(2)
    for tokens in (1, 6):
        mixer.step(projected[:, :tokens], *state)


LAYER = [
    Case(layer, {"nheads": 8}),
    Case(layer, {"is_mimo": True, "is_outproj_norm": True, "A_activation": "softplus", "dtype": F16}),
    Case(layer, {"nheads": 33, "ngroups": 3, "headdim": 5, "d_state": 18, "rope_fraction": 0, "dtype": F32}),
]
