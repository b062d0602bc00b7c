"""Seeded random calls against float64: shapes, strides, options, dtypes, packings and split points all at once."""

import contextlib
import random

import pytest
import torch
from reporting import counts, meet_known_limit
from support import (
    CPU,
    OPTIONAL_TENSORS,
    PORTABLE,
    TOLERANCES,
    cancelled_gradients,
    cases,
    error,
    gradients,
    m3,
    make_call,
    map_tensors,
    misses,
    outputs,
    poisoned_memory,
    random_cotangents,
    tf32_switch,
    without,
)
from support.package import is_hopper

DRAWS_PER_TEST = 10
CPU_DRAWS, GPU_DRAWS = 40, 2000


def draw_sizes(rng, target):
    if target.device == "cpu":
        return {"headdim": rng.randint(2, 12), "d_state": 2 * rng.randint(1, 8), "rank": rng.randint(1, 8)}
    if target.path == "hopper":
        return {"headdim": rng.choice([64, 128]), "d_state": rng.choice([64, 128]), "rank": rng.choice([1, 2, 4, 8])}
    # The bounds are on a tensor's L2 error, which says little about a handful of 16-bit sums.
    least = 3 if target.dtype == torch.float32 else 8
    unit, most = rng.choice([1, 8]), rng.choice([40, 140, 256])
    return {
        "headdim": unit * rng.randint(-(-least // unit), most // unit),
        "d_state": 2 * unit * rng.randint(-(-least // unit), rng.choice([40, 140, 256]) // (2 * unit)),
        "rank": rng.randint(1, 8),
    }


def draw_call(rng, target):
    sizes, ngroups = draw_sizes(rng, target), rng.choice([1, 1, 2, 3])
    longest = rng.choice([40, 40, 150] if target.device == "cpu" else [40, 150, 150, 1500])
    lengths = [rng.choice([0, 1, rng.randint(2, longest)]) for _ in range(rng.randint(0, 5))]
    lengths.insert(rng.randint(0, len(lengths)), rng.randint(24, longest))
    options = [name for name in OPTIONAL_TENSORS if rng.random() < (0.3 if name == "norm_weight" else 0.7)]
    call = make_call(
        target,
        **{**sizes, "rank": rng.choice([None, sizes["rank"], sizes["rank"]])},
        **rng.choice([{"lengths": lengths}, {"batch": rng.randint(1, 3), "seqlen": max(lengths)}]),
        nheads=ngroups * rng.randint(3 if ngroups == 1 else 2, 4),
        ngroups=ngroups,
        num_angles=rng.choice([sizes["d_state"] // 4, sizes["d_state"] // 2, rng.randint(0, sizes["d_state"] // 2)]),
        per_head_angles=rng.random() < 0.3,
        per_channel_skip=rng.random() < 0.3,
        options=options,
        state=rng.random() < 0.5,
        decay=rng.choice([0.01, 1.0, 5.0]),
        side_dtype=rng.choice([None, torch.float32, target.dtype]),
        parameter_dtype=rng.choice([None, target.dtype]),
        index_dtype=rng.choice([torch.int32, torch.int64]),
        rotary=rng.choice([None, "interleaved", "half"]),
        squash_angles=rng.random() < 0.8,
    )
    return map_tensors(lambda x: rng.choice(cases.RESTRIDINGS)(x), call) if rng.random() < 0.6 else call


def sensitivities(results, call, want, dtype):
    """How far the exact results move, at worst of eight tries, when q, k and v change by one rounding of an operand."""
    roundoff = (
        torch.finfo(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).eps / 2
    )  # TF32 has the latter's
    moved = dict.fromkeys(want, 0.0)
    for _ in range(8):
        changed = results(
            {**call, **{name: call[name] * (1 + roundoff * torch.randn_like(call[name])) for name in "qkv"}}
        )
        moved = {name: max(x, error(changed[name], want[name])) for name, x in moved.items()}
    return moved


def in_float16(call):
    """The same values with three more bits for the kernels to work in. The gradients of dt and adt need range."""
    call = map_tensors(lambda x: x.half() if x.dtype == torch.bfloat16 else x, call)
    return {**call, "dt": call["dt"].float(), "adt": call["adt"].float()}


def lost_to_bfloat16(missed, finer, want):
    """The gradients that meet bfloat16's bound in float16, and are no further off than three bits fewer explain."""
    gradient_names = [name for name in missed if name != "y" and not name.startswith("state.")]
    errors = {name: error(finer[name], want[name]) for name in gradient_names}
    bound = TOLERANCES[torch.bfloat16].gradient
    return [name for name, found in errors.items() if found <= bound and missed[name] <= 2 * 8 * found]


def check_draw(target, seed):
    """Misses count as expected failures only where one of the norm's two limits in docs/api.md explains them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    if target.device == "cuda":
        on_hopper = rng.random() < 0.2 and is_hopper()
        dtype = rng.choice([torch.bfloat16, torch.float16] + [torch.float32] * (not on_hopper))
        target = target._replace(path="hopper" if on_hopper else "portable", dtype=dtype)
    call, forward = draw_call(rng, target), target.forward
    if "cu_seqlens" not in call and rng.random() < 0.4:
        forward = cases.in_two_runs(forward, rng.randint(0, call["v"].shape[1]))

    # The reference is too slow for so many draws on a card, and test_forward.py holds the torch path to it.
    def exact(**call):
        return m3.reference(**call) if target.device == "cpu" else m3.forward(**call, path="torch")

    uses_tf32 = target.device == "cuda" and rng.random() < 0.3
    with tf32_switch() if uses_tf32 else contextlib.nullcontext(), poisoned_memory(target.device):
        cotangents = random_cotangents(target, call, return_state=rng.random() < 0.5)

        def results(forward, call):
            return {**outputs(forward, call), **gradients(forward, call, cotangents)}

        wide, dtype = map_tensors(torch.Tensor.double, call), call["v"].dtype
        got, want = results(forward, call), results(exact, wide)
        overflowing = [
            name for name, x in want.items() if dtype == torch.float16 and x.to(got[name].dtype).isinf().any()
        ]
        got, want = without(got, *overflowing), without(want, *overflowing)
        missed = misses(got, want, dtype)
        is_rounded_under_norm = "norm_weight" in call and (uses_tf32 or dtype != torch.float32)
        is_hopper_under_norm = is_rounded_under_norm and target.path == "hopper"

        draws = f"random calls on {target.device}"
        hopper_draws = f"{draws}, hopper path with the norm in {dtype}"
        counts.update([draws, hopper_draws] if is_hopper_under_norm else [draws])
        shapes = {name: tuple(call[name].shape) for name in ("q", "v")}
        report = f"{target.path}, {dtype}, TF32 {uses_tf32}, {shapes}: {missed}"

        cancelled = list(cancelled_gradients(target, call, missed))
        unexplained, near_zero = without(missed, *cancelled), []
        if unexplained and is_rounded_under_norm:
            moved = sensitivities(lambda call: results(exact, call), wide, want, dtype)
            report += f"; the exact results move by { {name: moved[name] for name in unexplained} }"
            near_zero = [name for name, found in unexplained.items() if found <= 2 * moved[name]]
            unexplained = without(unexplained, *near_zero)
        if unexplained and is_hopper_under_norm and dtype == torch.bfloat16:
            cancelled += lost_to_bfloat16(unexplained, results(forward, in_float16(call)), want)
        assert not without(unexplained, *cancelled), report

    if missed:
        counts[f"{draws}: miss a bound through a known limit"] += 1
        meet_known_limit(f"seed {seed}: {report}")
    if cancelled:
        counts[f"{hopper_draws if is_hopper_under_norm else draws}: miss a bound, as a gradient cancels"] += 1
    if near_zero:
        counts[f"{draws}: miss a bound, as the norm's input is nearly zero"] += 1


@pytest.mark.parametrize(
    ("target", "first_seed"),
    [
        target.param(seed, id=str(seed))
        for target, draws in [(CPU, CPU_DRAWS), (PORTABLE, GPU_DRAWS)]
        for seed in range(0, draws, DRAWS_PER_TEST)
    ],
)
def test_random_calls_match_float64(target, first_seed):
    failures = []
    for seed in range(first_seed, first_seed + DRAWS_PER_TEST):
        try:
            check_draw(target, seed)
        except AssertionError as failure:
            failures.append(f"seed {seed}: {failure}")
    assert not failures, "\n".join(failures)
