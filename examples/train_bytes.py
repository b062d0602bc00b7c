"""Train a small language model on the bytes of a text file, save it, load it again and generate.

With --plot, the same model is also trained in float32 on the `torch` path with the plain loss, from the same weights
and batches, and the two loss curves are drawn. --compile, --graph and --fp8 turn on the ways of faster_steps.py.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from demo import DEVICE, ON_GPU, m3
from faster_steps import FP8_MULTIPLE, InOneGraph, compile_blocks, use_fp8
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

LEARNING_RATE, WARM_UP_SHARE, WEIGHT_DECAY = 3e-3, 0.1, 0.1


def train(text: Tensor, args: argparse.Namespace, is_baseline: bool) -> tuple[Any, list[float]]:
    """The model, and its loss at every step in bits per byte."""
    torch.manual_seed(args.seed)
    sizes = {"d_model": args.d_model, "d_intermediate": 2 * args.d_model, "n_layer": args.layers, "vocab_size": 256}
    ssm_cfg = {"d_state": 64, "is_mimo": args.rank > 1, "mimo_rank": args.rank}
    # The weights stay float32: bfloat16 would round away AdamW's steps on dt_bias, D, the biases and the norm weights.
    model = m3.Mamba3LM({**sizes, "ssm_cfg": ssm_cfg}, device=DEVICE, path="torch" if is_baseline else None)
    in_graph = args.graph and not is_baseline
    if args.fp8 and not is_baseline:
        use_fp8(model)
    if (args.compile or args.fp8) and not is_baseline:
        compile_blocks(model)
    matrices = [x for x in model.parameters() if x.dim() == 2]
    others = [x for x in model.parameters() if x.dim() != 2]
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
    rate = torch.tensor(LEARNING_RATE, device=DEVICE)  # a graph would keep a number for ever
    optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True, capturable=in_graph)

    def share_of_rate(step: int) -> float:
        return min((step + 1) / (WARM_UP_SHARE * args.steps), (1 + math.cos(math.pi * step / args.steps)) / 2)

    def eager_step(batch: Tensor) -> Tensor:
        if is_baseline:
            loss = F.cross_entropy(model(batch).logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
        else:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run: Any = InOneGraph(eager_step) if in_graph else eager_step
    windows, losses = text.unfold(0, args.length, 1), []
    starts = torch.randint(len(windows), (args.steps, args.batch), device=DEVICE)
    for step in tqdm(range(args.steps), "baseline" if is_baseline else "training", unit="step"):
        for group in optimizer.param_groups:
            group["lr"].fill_(LEARNING_RATE * share_of_rate(step))
        losses.append(run(windows[starts[step]].long()))
    return model, (torch.stack(losses) / math.log(2)).tolist()


def plot(losses: list[float], baseline: list[float], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    curves.plot(baseline, color="0.7", linewidth=3, label="torch path, float32")
    curves.plot(losses, linewidth=0.8, label="kernels, bfloat16" if ON_GPU else "torch path again: there is no GPU")
    curves.set_ylabel("training loss, bits per byte")
    curves.legend()
    gap.plot([ours - exact for ours, exact in zip(losses, baseline)], linewidth=0.8)
    gap.set(xlabel="step", ylabel="difference")
    figure.savefig(file, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("output", type=Path, help="a new or empty folder for the checkpoint")
    parser.add_argument("--plot", type=Path, help="where to draw the two loss curves; needs matplotlib")
    sizes = {"steps": 300, "batch": 32, "length": 256, "d_model": 256, "layers": 2, "rank": 1}
    for name, default in sizes.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=default, help=f"default {default}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true", help="compile the blocks")
    parser.add_argument("--graph", action="store_true", help="replay each step from one CUDA graph")
    parser.add_argument("--fp8", action="store_true", help="FP8 projections, compiled; needs compute capability 8.9")
    args = parser.parse_args()
    if (args.graph or args.fp8) and not ON_GPU:
        parser.error("--graph and --fp8 need a GPU")
    if args.fp8 and args.batch * args.length % FP8_MULTIPLE != 0:
        parser.error(f"--fp8 needs --batch times --length to be a multiple of {FP8_MULTIPLE}")
    if min(getattr(args, name) for name in sizes) < 1 or args.d_model % 32 != 0 or args.rank > 8:
        parser.error("sizes must be at least 1, --d-model a multiple of 32, and --rank at most 8")
    if not args.text.is_file() or args.text.stat().st_size <= args.length:
        parser.error(f"{args.text} is not a file of more than {args.length} bytes")
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        parser.error(f"{args.output} exists and is not an empty folder")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib")
    args.output.mkdir(parents=True, exist_ok=True)
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"{args.plot.parent} is not a folder")
    return args


def main() -> None:
    args = parse_arguments()
    print(f"Training on {torch.cuda.get_device_name() if ON_GPU else 'the CPU, which is slow: try small sizes'}.")
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).to(DEVICE)
    model, losses = train(text, args, is_baseline=False)
    model.save_pretrained(args.output)
    tail = max(1, args.steps // 10)
    print(f"Saved to {args.output}. The last {tail} steps have {sum(losses[-tail:]) / tail:.4f} bits per byte.")

    loaded = m3.Mamba3LM.from_pretrained(args.output, DEVICE, torch.bfloat16 if ON_GPU else None)
    (sample,) = loaded.generate([text[:32].long()], max_new_tokens=args.length, top_k=0, top_p=0.9, temperature=0.8)
    print(
        "".join(c if c.isprintable() or c in "\n\t" else "?" for c in bytes(sample.tolist()).decode(errors="replace"))
    )

    if args.plot:
        _, baseline = train(text, args, is_baseline=True)
        largest = max(abs(ours - exact) for ours, exact in zip(losses, baseline))
        print(f"The baseline ends at {sum(baseline[-tail:]) / tail:.4f}. No step differs by more than {largest:.4f}.")
        plot(losses, baseline, args.plot)


if __name__ == "__main__":
    main()
