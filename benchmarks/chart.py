"""Draw the README's chart from the recorded results. write_docs.py does this too."""

import argparse
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from records import file_of, read

CHART = Path(__file__).resolve().parents[1] / "docs" / "speedup.svg"
CASES = {
    "1.5b": "1.5B layer: 4 x 4,096 x 64",
    "train": "training: 8 x 2,048 x 32",
    "long": "long: 1 x 32,768 x 32",
    "packed": "packed: 1 x 16,384 x 32",
    "short": "prompt: 1 x 512 x 64",
}
PASSES = {"forward": "Forward", "fwd + bwd": "Forward and backward"}
RANKS = {1: ("SISO", "#1f6fb2"), 4: ("MIMO, rank 4", "#e8923a")}

Key = tuple[str, str, int]


def speedups() -> dict[Key, float]:
    rows = [row for row in read(file_of("scan")) if row["case"] in CASES]
    rows = [row for row in rows if (row["path"], row["dtype"]) == ("hopper", "bfloat16") and row["rank"] in RANKS]
    return {(row["pass"], row["case"], row["rank"]): row["official us"] / row["us"] for row in rows}


def draw(speedup: dict[Key, float]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle("Speedup over the official kernels: H100, bfloat16, batch x tokens x heads", fontsize=11)
    panels = figure.subplots(1, len(PASSES), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (name, title) in zip(panels, PASSES.items()):
        for shift, (rank, (label, colour)) in zip((-0.2, 0.2), RANKS.items()):
            places = [index + shift for index in range(len(CASES))]
            bars = panel.barh(places, [speedup[name, case, rank] for case in CASES], 0.38, color=colour, label=label)
            panel.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
        panel.axvline(1, color="black", linewidth=1, linestyle="--", label="official")
        panel.set_title(title, fontsize=10)
        panel.set_xticks([])
        panel.set_yticks(range(len(CASES)), list(CASES.values()))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, 1.12 * max(speedup.values()))
    panels[-1].legend(frameon=False, fontsize=9, loc="upper right")
    return figure


def write_chart(output: Path = CHART) -> None:
    # Text stays text and nothing is random or dated, so that the file changes only when a figure does.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mamba3"}):
        draw(speedups()).savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=CHART)
    write_chart(parser.parse_args().output)


if __name__ == "__main__":
    main()
