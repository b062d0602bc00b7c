"""The tables and sentences that the manual takes from the recorded results, by the name of their place on a page."""

from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple, Optional

from records import DOCUMENTED_CARD, PASSES, SECOND_CARD, Row, file_of, read

FORWARD, BACKWARD = PASSES
SEPARATE = "†"
SCAN_CASES = ("1.5b", "train", "long", "packed", "short")
LAYER_CASES = {
    "forward": "forward",
    "backward": "forward and backward",
    "step-1": "a step, batch 1",
    "step-128": "a step, batch 128",
}
RANKS = {"SISO": {"rank": 1}, "Rank 4": {"rank": 4}}
BOTH_PASSES = {"Forward": {"pass": FORWARD}, "With backward": {"pass": BACKWARD}}

Filters = dict[str, Row]  # for each heading, the fields that its rows have


class Column(NamedTuple):
    heading: str  # empty in the column that takes its group's heading
    field: str
    text: Callable[[Row], str]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(field: str, heading: str = "", form: Optional[str] = None, unit: float = 1) -> Column:
    def text(row: Row) -> str:
        mark = SEPARATE if row.get(f"{field.split()[0]} run") == "separate" else ""
        return (form.format if form else number)(row[field] / unit) + mark

    return Column(heading, field, text)


def speedup(row: Row, peer: str = "official") -> float:
    return row[f"{peer} us"] / row["us"]


US, ROOFLINE, TORCH = figure("us"), figure("roofline", "roofline", "{:.0%}"), figure("torch us", "PyTorch")
OFFICIAL = [figure("official us", "official"), Column("speedup", "official us", lambda row: f"{speedup(row):.1f}x")]


def select(rows: Iterable[Row], fields: Row) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in fields.items())]


def of_second_card(benchmark: str, **fields: Any) -> list[Row]:
    name = SECOND_CARD.removeprefix("NVIDIA ")
    return [{**row, "card": name} for row in select(read(file_of(benchmark, SECOND_CARD)), fields)]


def recorded(benchmark: str, having: Optional[str] = None, **fields: Any) -> list[Row]:
    """The rows with those fields, and with the figure `having`. They are all of one card."""
    cards = select(read(file_of(benchmark)), fields), of_second_card(benchmark, **fields)
    first, second = ([row for row in rows if having is None or having in row] for rows in cards)
    return first or second


def by_case(rows: Iterable[Row]) -> Filters:
    return {row["case"]: {"case": row["case"]} for row in rows}


def table(corner: str, rows: list[Row], lines: Filters, groups: Filters, columns: Sequence[Column]) -> str:
    """A line for each of `lines`, and the columns once for each of `groups`. What has no figure at all is left out."""

    def cell(line: Row, group: Row, column: Column) -> str:
        found = [row for row in select(rows, {**line, **group}) if column.field in row]
        if len(found) > 1:
            raise ValueError(f"{corner}: {len(found)} records have {line} and {group}")
        return column.text(found[0]) if found else ""

    card = f" ({rows[0]['card']})" if rows and "card" in rows[0] else ""
    grid = [[corner + card, *lines]]
    for name, group in groups.items():
        grid += [
            [column.heading or name, *(cell(line, group, column) for line in lines.values())] for column in columns
        ]
    if not any(any(cells[1:]) for cells in grid[1:]):
        return "Not measured yet."
    header, *body = zip(*(cells for cells in grid if any(cells[1:])))
    shown = [header, ["---", *["--:"] * (len(header) - 1)], *(cells for cells in body if any(cells[1:]))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in shown)


def tables(*texts: str) -> str:
    return "\n\n".join(texts)


def headline() -> str:
    rows = recorded("scan", case="1.5b", path="hopper", dtype="bfloat16")
    scan = {(row["pass"], row["rank"]): f"{speedup(row):.1f}" for row in rows if row["rank"] in (1, 4)}
    layer_rows = [recorded("layer", case="backward", rank=rank)[0] for rank in (1, 4)]
    step_rows = [recorded("training", op="eager", case=case, rank=1)[0] for case in ("187m-8", "440m-8", "1.5b-4")]
    layer, steps = [speedup(row) for row in layer_rows], [f"{step_speedup(row):.1f}" for row in step_rows]
    apart = [
        name
        for name, own in (("kernels", rows), ("layer", layer_rows), ("model", step_rows))
        if any(row.get("official run") == "separate" for row in own)
    ]
    listed = " and ".join(filter(None, [", ".join(apart[:-1]), *apart[-1:]]))
    caveat = f" The times of the official {listed} come from separate runs.\n" if apart else " "
    where = "Side by side on one H100" if all(row.get("official run") == "same" for row in rows) else "On an H100"
    return (
        f"{where}, the scan of a 1.5B model's layer runs its forward {scan[FORWARD, 1]} times (SISO) and "
        f"{scan[FORWARD, 4]} times (MIMO)\nas fast as the official kernels, and forward plus backward "
        f"{scan[BACKWARD, 1]} and {scan[BACKWARD, 4]} times. With its projections, the whole layer\n"
        f"trains {layer[0]:.1f} and {layer[1]:.1f} times as fast. "
        f"A whole training step of the 187M, 440M and 1.5B models is {steps[0]}, {steps[1]} and {steps[2]} times\n"
        f"as fast as the official model's.{caveat}[Performance](docs/performance.md) has the times and the method."
    )


def setting() -> str:
    software = {row["software"] for file in file_of("scan").parent.glob("*.json") for row in read(file)}
    return f"Measured on an {DOCUMENTED_CARD} ({' or '.join(sorted(software))}), unless a table names another card."


def hopper() -> str:
    rows, lines = recorded("scan", path="hopper", dtype="bfloat16"), {case: {"case": case} for case in SCAN_CASES}
    corners = {FORWARD: "Forward, us", BACKWARD: "Forward and backward, us"}
    columns = [US, ROOFLINE, *OFFICIAL]
    return tables(*(table(corners[way], select(rows, {"pass": way}), lines, RANKS, columns) for way in PASSES))


def memory() -> str:
    rows = recorded("scan", case="1.5b", path="hopper", dtype="bfloat16")
    fields = {"kept MiB": "kept", "official kept": "official", "peak MiB": "peak", "official peak": "official"}
    columns = [figure(field, heading, "{:,.0f}") for field, heading in fields.items()]
    lines = {f"{name}, {way.lower()}": {**RANKS[name], **BOTH_PASSES[way]} for name in RANKS for way in BOTH_PASSES}
    return table("1.5b, MiB", rows, lines, {"": {}}, columns)


def scaling() -> str:
    rows = recorded("scan", case="S=20480", path="hopper", dtype="bfloat16")
    columns = [figure("x time", form="{:.1f}x"), figure("x peak", "peak", "{:.1f}x")]
    groups = {f"{name}, time": rank for name, rank in RANKS.items()}
    return table("Ten times the length", rows, BOTH_PASSES, groups, columns)


def portable() -> str:
    lines = {case: {"case": case, "path": "portable", "dtype": "bfloat16"} for case in SCAN_CASES}
    lines["train, `--dtype float32`"] = {"case": "train", "path": "portable", "dtype": "float32"}
    lines["the same with `--path torch`"] = {"case": "train", "path": "torch", "dtype": "float32"}
    lines["small"] = {"case": "small"}
    groups = {f"{way}, {name}": {**BOTH_PASSES[way], **RANKS[name]} for way in BOTH_PASSES for name in RANKS}
    return table("us", recorded("scan"), lines, groups, [US])


def equal_terms() -> str:
    rows = recorded("scan", dtype="bfloat16", case="1.5b", rank=1)
    lines = {"wgmma: `hopper`": {"path": "hopper"}, "mma.sync: `portable`": {"path": "portable"}}
    return table("1.5b, SISO forward, us", rows, lines, {"ours": {"pass": FORWARD}}, [US, *OFFICIAL])


def cliffs() -> str:
    rows = sorted(recorded("cliffs", path=None), key=lambda row: -row["x per token"])
    columns = [
        figure("x per token", "steepest step", "{:.2f}x"),
        figure("from", "from", "{:,.0f}"),
        figure("to", "to", "{:,.0f}"),
        Column("pass", "in", lambda row: row["in"]),
        figure("x first", "longest over first", "{:.2f}x"),
    ]
    return table("Sweep", rows, by_case(rows), {"": {}}, columns)


def invariance() -> str:
    rows, columns = recorded("options", op="invariance"), [US, figure("x default", "over the default", "{:.2f}x")]
    return table("Batch-invariant forward, us", rows, {case: {"case": case} for case in SCAN_CASES}, RANKS, columns)


def step() -> str:
    rows, sizes = recorded("step"), ((1, "float32"), (16, "float32"), (128, "float32"), (128, "bfloat16"))
    lines = {f"{batch}, {state}": {"batch": batch, "state": state} for batch, state in sizes}
    options = {
        f"{state}, {name}": {"state": state, **RANKS[name]} for state in ("float32", "bfloat16") for name in RANKS
    }
    costs = [
        figure("x slots", "shuffled slots", "{:.3f}x"),
        figure("x draft", "a draft of four", "{:.2f}x"),
        figure("x seed", "a seed", "{:.2f}x"),
        figure("alone us", "no overlap, us"),
        figure("host us", "host, us", "{:.0f}"),
    ]
    return tables(
        table("Batch and `ssm`, us", rows, lines, RANKS, [US, ROOFLINE, *OFFICIAL]),
        table("At batch 128", rows, options, {"": {"batch": 128}}, costs),
    )


def ring() -> str:
    rows = recorded("step", having="ring us")
    sizes = sorted({(row["batch"], row["state"] != "float32", row["state"]) for row in rows})
    lines = {
        f"{batch}, {state}, {name}": {"batch": batch, "state": state, **RANKS[name]}
        for batch, _, state in sizes
        for name in RANKS
    }
    columns = [
        figure("us", "a step"),
        figure("ring us", "with a ring"),
        figure("ring share", "its size", "{:.0%}"),
        figure("stored draft us", "a draft"),
        figure("ring draft us", "with a ring"),
        figure("ring draft share", "its size", "{:.0%}"),
    ]
    return table("Batch and `ssm`, us", rows, lines, {"": {}}, columns)


def layer() -> str:
    rows, lines = recorded("layer"), {name: {"case": case} for case, name in LAYER_CASES.items()}
    sizes = [figure("kept MiB", "kept, the output included", "{:,.0f}"), figure("peak MiB", "peak", "{:,.0f}")]
    return tables(
        table("us", rows, lines, RANKS, [US, *OFFICIAL, figure("host us", "host", "{:,.0f}")]),
        table("Forward and backward, MiB", rows, RANKS, {"": {"case": "backward"}}, sizes),
    )


def serving() -> str:
    rows, columns = recorded("serving"), [US, figure("apart us", "`step`, then `prefill`", "{:,.0f}")]
    return table("Decodes + prompts x length, us", rows, by_case(rows), RANKS, columns)


def model() -> str:
    decoding, training = recorded("model", op="generate"), recorded("model", op="train")
    columns = [figure("ms"), figure("kept GiB", "GiB kept", "{:.1f}")]
    return tables(
        table("Greedy `generate`, ms per token", decoding, by_case(decoding), RANKS, [figure("ms")]),
        table("Forward and backward, ms", training, by_case(training), RANKS, columns),
    )


def training() -> str:
    rows = recorded("training")
    lines = {row["case"] + ", rank 4" * (row["rank"] == 4): {"case": row["case"], "rank": row["rank"]} for row in rows}
    ahead = Column("speedup", "official ms", lambda row: f"{step_speedup(row):.1f}x")
    memory = [figure("peak GiB", "peak GiB", "{:.1f}"), figure("official GiB", "official", "{:.1f}")]
    eager = [figure("ms"), figure("official ms", "official"), ahead, *memory]
    ways = {"compiled, in one graph": {"op": "graph"}, "with FP8": {"op": "fp8"}}
    gain = Column("", "eager ms", lambda row: f"{row['eager ms'] / row['ms']:.2f}x")
    return tables(
        table("Eager", rows, lines, {"ms": {"op": "eager"}}, eager),
        table("Speedup over eager", rows, lines, ways, [gain]),
    )


def step_speedup(row: Row) -> float:
    return row["official ms"] / row["ms"]


def trainer() -> str:
    rows = recorded("trainer", case="440m-8")
    lines = {"labels alone": {"op": "plain"}, "with an `attention_mask`": {"op": "masked"}}
    columns = [figure("ms"), figure("loop ms", "the plain loop"), figure("peak GiB", "peak GiB", "{:.1f}")]
    return table("Trainer, 440m-8", rows, lines, {"ms": {}}, columns)


def modules() -> str:
    rows = recorded("modules")
    sizes = [figure("kept MiB", "kept MiB", "{:,.0f}"), figure("peak MiB", "peak MiB", "{:,.0f}")]
    return table("Forward and backward", rows, by_case(rows), {"us": {}}, [US, *OFFICIAL, *sizes])


def op_table(benchmark: str, op: str, corner: str, groups: Filters = BOTH_PASSES) -> str:
    rows = recorded(benchmark, op=op)
    return table(f"{corner}, us", rows, by_case(rows), groups, [US, ROOFLINE, OFFICIAL[0], TORCH])


def mamba1() -> str:
    block = recorded("mamba1", op="block")
    in_ms = [figure("us", unit=1e3), figure("torch us", "PyTorch", unit=1e3)]
    batches = {f"Batch {batch}": {"batch": batch} for batch in (1, 16, 128)}
    return tables(
        op_table("mamba1", "scan", "`selective_scan_fn`: B x C x L"),
        op_table("mamba1", "update", "`selective_state_update`: channels and state", batches),
        table("The block, ms", block, by_case(block), BOTH_PASSES, in_ms),
    )


def conv_and_norm() -> str:
    return tables(
        op_table("family", "conv", "`causal_conv1d_fn`: B x C x L"),
        op_table("family", "update", "`causal_conv1d_update`: B x C"),
        op_table("family", "norm", "`rms_norm`: tokens x C"),
    )


BLOCKS: dict[str, Callable[[], str]] = {
    "headline": headline,
    "setting": setting,
    "hopper": hopper,
    "memory": memory,
    "scaling": scaling,
    "portable": portable,
    "equal_terms": equal_terms,
    "cliffs": cliffs,
    "invariance": invariance,
    "groups": lambda: op_table("options", "groups", "`q` and `k`"),
    "precision": lambda: op_table("options", "precision", "Inputs"),
    "step": step,
    "ring": ring,
    "layer": layer,
    "serving": serving,
    "model": model,
    "training": training,
    "trainer": trainer,
    "modules": modules,
    "mamba2": lambda: op_table("family", "ssd", "B x S x H"),
    "mamba1": mamba1,
    "conv_and_norm": conv_and_norm,
    "mix_streams": lambda: op_table("family", "mix", "Tokens x n x C"),
}
