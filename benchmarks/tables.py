"""Writes the figures of results.json into the docs, between the markers `<!-- figures: NAME -->` and `<!-- end -->`."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
RESULTS = Path(__file__).with_name("results.json")
Cell = dict[str, Any]
Results = dict[str, Any]
X = "\N{MULTIPLICATION SIGN}"
FORMATS = {"nvfp4": "NVFP4", "fp8": "FP8", "fp8_block": "block FP8", "mxfp4": "MXFP4", "mxfp8": "MXFP8"}
FORMATS |= {"int4_g128": "INT4", "int4_g128_zp": "INT4 with zero points", "int4_g32": "INT4 in groups of 32"}
EXPERTS = {512: "Nemotron-3-Super, 22 of 512", 128: "Qwen3-30B-A3B, 8 of 128", 32: "DeepSeek-V3, 8 of 32"}


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = [header.split(" | "), ["---"] * len(header.split(" | ")), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines).replace(" x ", f" {X} ")


def us(cell: Cell | None, name: str = "ours") -> str:
    value = cell and cell["us"].get(name)
    return "" if not value else f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"


def digits(value: float) -> str:
    return f"{value:#.3g}".rstrip(".")


def speed(cells: Iterable[Cell], *peers: str, times: str = "us", lowest: bool = False) -> str:
    """Ours relative to the fastest of the peers, as a geometric mean."""
    ratios = [min(cell[times][peer] for peer in peers if peer in cell[times]) / cell[times]["ours"] for cell in cells]
    show = "{:.0%}".format if peers == ("floor",) else f"{{:.2f}}{X}".format
    return show(geometric_mean(ratios)) + (f" ({show(min(ratios))})" if lowest else "")


def rows_in(cells: Iterable[Cell], low: int, high: int) -> list[Cell]:
    return [cell for cell in cells if low <= cell["rows"] <= high]


def by_layer(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    layers: dict[str, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: cell["rows"]):
        layers.setdefault(f"{FORMATS[cell.get('format', 'nvfp4')]} {cell['n']} x {cell['k']}", []).append(cell)
    return layers


def twin(cell: Cell, others: Iterable[Cell]) -> Cell | None:
    """The same case in another section."""
    keys = ("case", "n", "k", "format", "experts", "rows")
    return next((other for other in others if all(other.get(key) == cell.get(key) for key in keys)), None)


def machine(found: Cell) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    return f"The machine has an {found['gpu']} and {found['cores']} cores, with {versions}."


def engine_runs(r: Results) -> dict[str, Cell]:
    return {key.removeprefix("vllm "): r[key] for key in sorted(r) if key.startswith("vllm ")}


def medians(run: Cell) -> dict[str, tuple[float, float]]:
    """By measure, the milliseconds with the plugin off and on."""
    return {key: (median(off), median(run["ms"]["on"][key])) for key, off in run["ms"]["off"].items()}


def headlines(r: Results) -> str:
    def row(name: str, ms: dict[str, tuple[float, float]]) -> list[str]:
        rates = "{:.0f} → {:.0f}".format(*(1e3 / time for time in ms["batch 1"]))
        keys = "batch 1", "batch 16", "batch 64", "first token"
        return [name, rates, *(f"{ms[key][0] / ms[key][1]:.2f}{X}" for key in keys)]

    header = f"vLLM on an {r['engine machine']['gpu']}, plugin off → on | Tokens/s at batch 1"
    rows = [row(name, medians(run)) for name, run in engine_runs(r).items()]
    return table(f"{header} | Speed at batch 1 | At 16 | At 64 | To the first token", rows)


def in_vllm(r: Results) -> str:
    rows = [
        (name, *(f"{digits(off)} → {digits(on)}" for off, on in medians(run).values()), f"{run['correlation']:.3f}")
        for name, run in engine_runs(r).items()
    ]
    return table("Milliseconds, off → on | First token | A step at batch 1 | At 16 | At 64 | Correlation", rows)


def step_shares(r: Results) -> str:
    runs = engine_runs(r)
    kinds = next(iter(runs.values()))["shares"]
    rows = [
        (name, digits(run["busy ms"]), *(f"{share:.0%}" if share else "" for share in run["shares"].values()))
        for name, run in runs.items()
    ]
    return table(" | ".join(["A step at batch 1", "GPU busy, ms", *kinds]), rows)


def mixed_in_vllm(r: Results) -> str:
    ms = r["mixed in vllm"]["ms"]
    names = {"off": "vLLM's FlashAttention-3", "on": "Ours"}
    rows = [(name, *(digits(time) for time in ms[side].values())) for side, name in names.items()]
    return table(" | ".join(["Milliseconds per token", *map(str.capitalize, ms["on"])]), rows)


def kernels(r: Results) -> str:
    nine, prefill = r["decode"][:9], r["prefill"][:9]
    rows = [
        ("NVFP4 at 1 to 16 rows", f"{speed(nine, 'humming')} Humming; {speed(nine, 'floor')} of the rate of reading"),
        ("NVFP4 and FP8 at 17 to 256 rows", f"{speed(rows_in(r['wide'], 17, 256), 'humming')} Humming"),
        ("The same at 4,096 rows", f"{speed(rows_in(r['wide'], 4096, 4096), 'cublas')} cuBLAS on unquantised bf16"),
        ("FP8 with FP8 activations at 64 to 4,096 rows", fp8_summary(r)),
        ("NVFP4 experts at 1 to 4,096 tokens", f"{speed(r['moe'], 'humming')} Humming"),
        ("INT4 at 1 and 16 rows", f"{speed(rows_in(r['int4'], 1, 16), 'humming')} Humming"),
        ("Attention in prefill", f"{speed(prefill, 'fa3')} FlashAttention-3"),
        ("Attention in decode", f"{speed(r['attention decode'][:3], 'fa3')} FlashAttention-3"),
    ]
    cards = " and ".join(dict.fromkeys(r[name]["gpu"] for name in r if name.endswith("machine")))
    return table(f"On an {cards} | Speed, side by side (geometric mean)", rows)


def linear_summary(r: Results) -> str:
    nine, wide = r["decode"][:9], r["wide"]
    groups = {
        "NVFP4, the nine cells": nine,
        "… with a torch kernel between calls": [{"us": cell["interleaved_us"]} for cell in nine],
        "… with fp16 activations": r["fp16"],
        "… on the portable path": r["portable decode"],
        "NVFP4 6144 x 4096 and 4096 x 4096, up to 16 rows": r["decode"][9:],
        "FP8 gate_up and down, up to 16 rows": r["fp8"][:6],
        "FP8 4640 x 4096, up to 16 rows": r["fp8"][6:],
        "17 to 256 rows": rows_in(wide, 17, 256),
        "1,024 and 4,096 rows": rows_in(wide, 1024, 4096),
        "4,096 rows": rows_in(wide, 4096, 4096),
        "… NVFP4 on the portable path": r["portable wide"],
        "NVFP4 at 48, 96, 192, 384, 640 and 1,536 rows": r["between"],
    }
    rows = [
        (
            title,
            speed(cells, "floor") if cells[0].get("rows", 1) <= 16 else "",
            *(speed(cells, peer, lowest=True) for peer in ("humming", "cublas")),
        )
        for title, cells in groups.items()
    ]
    return table("Our speed relative to | the floor | Humming (lowest cell) | cuBLAS (lowest cell)", rows)


def few_rows(cells: list[Cell], peers: dict[str, str]) -> str:
    rows = [
        (name, us(series[0], "floor"), *(" / ".join(us(cell, peer) for cell in series) for peer in peers))
        for name, series in by_layer(cells).items()
    ]
    return table(" | ".join(["Weight", "Floor", *peers.values()]), rows)


def by_rows(cells: list[Cell], show: Callable[[Cell], str]) -> str:
    counts = sorted({cell["rows"] for cell in cells})
    rows = [(name, *map(show, series)) for name, series in by_layer(cells).items()]
    return table(" | ".join(["Weight", *(f"{count:,}" for count in counts)]), rows)


def relative_time(cell: Cell, usual: Iterable[Cell]) -> str:
    other = twin(cell, usual)
    assert other, f"{cell} was timed in only one section"
    return f"{cell['us']['ours'] / other['us']['ours']:.1f}{X}"


def attention(cells: list[Cell], r: Results) -> str:
    decode = "floor" in cells[0]["us"]

    def row(cell: Cell) -> list[str]:
        times, portable = cell["us"], twin(cell, r["portable attention"])
        rate = (
            f"{times['floor'] / times['ours']:.1%}"
            if "floor" in times
            else f"{cell['flops'] / times['ours'] / 1e6:.0f}"
        )
        pages = [times.get(f"ours, pages of {size}") for size in (16, 1)]
        return [
            re.sub("heads |dims |decode ", "", cell["case"]),
            f"{us(cell)} ({rate})",
            *(us(cell, name) for name in ("fa3", "cudnn")),
            speed([cell], "fa3", "cudnn") if {"fa3", "cudnn"} & {*times} else "",
            us(cell, "ours, ver=3"),
            *(f"{time / times['ours'] - 1:+.0%}" if time else "" for time in pages),
            us(portable),
            us(cell, "fa2"),
        ]

    ours = "Ours (of the floor)" if decode else "Ours (TFLOP/s)"
    header = f"Case | {ours} | FA3 | cuDNN | Ratio | Ours, `ver=3` | Pages of 16 | Pages of 1 | Portable path | FA2"
    return table(header, map(row, cells))


def engine_batches(r: Results) -> str:
    found, others = r["engine batches"], ("no hint", "exact table", "apart", "16-bit q")
    rows = [
        (c["case"], us(c), us(c, "fa3"), speed([c], "fa3"), *(us(c, name) for name in others), us(c, "floor"))
        for c in found["batches"]
    ]
    header = "Batch | Ours | FA3 | Ratio | Ours, no hint | Exact table | Apart | 16-bit queries | Floor"
    ratios = [mix["ratio"] for mix in found["mixes"]]
    close = sum(ratio <= 1.15 for ratio in ratios)
    added = " and ".join(f"{c['us']['appending'] - c['us']['plain']:.1f} µs to {c['case']}" for c in found["appending"])
    return (
        f"{table(header, rows)}\n\nOf {len(ratios)} random mixes, {close} take at most "
        f"1.15{X} the time of their parts run apart. The median is {median(ratios):.2f}{X}, and the worst is "
        f"{max(ratios):.2f}{X}.\n\nIn decode, appending a key with rotary adds {added.replace(' x ', f' {X} ')}."
    )


def latent(r: Results) -> str:
    rows = [
        (c["case"], us(c), us(c, "flashmla"), speed([c], "flashmla"), us(twin(c, r["portable sparse"]["sparse"])))
        for c in r["engine batches"]["latent"] + r["engine batches"]["sparse"]
    ]
    return table("Case | Ours | FlashMLA | Ratio | Portable path", rows)


def wide_heads(r: Results) -> str:
    rows = [
        (re.sub("heads |, dims.*", "", c["case"]), us(c), us(c, "efficient"), speed([c], "efficient"), us(c, "floor"))
        for c in r["wide heads"]
    ]
    return table("Case | Ours | torch | Ratio | Floor", rows)


def by_batch(cells: list[Cell], title: str, peer: str) -> str:
    counts, models = (list(dict.fromkeys(cell[key] for cell in cells)) for key in ("rows", "model"))
    rows = [(name, *(f"{us(c)} ({speed([c], peer)})" for c in cells if c["model"] == name)) for name in models]
    return table(" | ".join([title, *(f"Batch {count}" for count in counts)]), rows)


def experts(r: Results) -> str:
    rows = [
        (
            EXPERTS[cell["experts"]],
            f"{cell['rows']:,}",
            *(us(cell, name) for name in ("floor", "ours", "humming")),
            speed([cell], "humming"),
            *(us(twin(cell, r[section])) for section in ("moe invariant", "portable moe")),
        )
        for cell in r["moe"]
    ]
    return table("Experts | Tokens | Floor | Ours | Humming | Ratio | Ours, `batch_invariant` | Portable path", rows)


def integers(r: Results) -> str:
    few, portable = rows_in(r["int4"] + r["int4 variants"], 1, 16), r["int4 portable"]
    groups = {
        FORMATS[format] + suffix: [cell for cell in cells if cell["format"] == format]
        for cells, suffix in ((few, ""), (portable, ", on the portable path"))
        for format in dict.fromkeys(cell["format"] for cell in cells)
    }
    rows = [
        (title, *(speed(cells, peer, lowest=True) for peer in ("floor", "humming"))) for title, cells in groups.items()
    ]
    return table("At 1 and 16 rows, relative to | the floor (lowest cell) | Humming (lowest cell)", rows)


def integer_experts(r: Results) -> str:
    rows = [
        (EXPERTS[c["experts"]], f"{c['rows']:,}", us(c, "floor"), us(c), us(c, "humming"), speed([c], "humming"))
        for c in r["int4 moe"]
    ]
    mean = f"The geometric mean is {speed(r['int4 moe'], 'humming')} Humming."
    return f"{table('INT4 experts | Tokens | Floor | Ours | Humming | Ratio', rows)}\n\n{mean}"


def fp8_summary(r: Results) -> str:
    row, block = ([cell for cell in r["a8"] if peer in cell["us"]] for peer in ("cutlass", "deepgemm"))
    return f"{speed(row, 'cutlass')} CUTLASS with a scale per row; {speed(block, 'deepgemm')} DeepGEMM with blocks"


def fp8_four_bits(r: Results) -> str:
    rows = [
        (name, us(c), us(c, "ours, 16 bits"), speed([c], "ours, 16 bits"), us(c, "humming"))
        for name, (c,) in by_layer(r["a8 four bits"]).items()
    ]
    return table("Weight | Ours | Ours with 16 bits | Ratio | Humming with FP8", rows)


def fp8_experts(r: Results) -> str:
    rows = [(EXPERTS[c["experts"]], f"{c['rows']:,}", us(c), us(twin(c, r["a8 moe plain"]))) for c in r["a8 moe"]]
    return table("Block FP8 experts | Tokens | Ours | Ours with 16 bits", rows)


def decode_step(r: Results) -> str:
    rows = [
        (c["rows"], us(c, "floor"), f"{us(c)} ({speed([c], 'floor')})", us(c, "humming"), speed([c], "humming"))
        for c in r["decode step"]
    ]
    return table("Rows | Floor | Ours (of the floor) | Humming | Ratio", rows)


def model(r: Results) -> str:
    rows = [
        (name, f"{m['graph_rate']:.1f}", f"{m['eager_rate']:.1f}", seconds(m["first_seconds"]), size(m["bytes"]))
        for name, m in r["model speed"].items()
    ]
    header = "Model, attention | Tokens/s as a CUDA graph | Tokens/s from `generate()` | First token | GPU memory"
    load = r["model memory"]
    peaks = (f"{load[name] / load['bytes']:.3f}{X}" for name in ("allocated", "reserved"))
    text = "Cut to {} layers, its checkpoint has {}. Loading peaks at {} that in allocated GPU memory, and {} reserved."
    return f"{table(header, rows)}\n\n{text.format(load['layers'], size(load['bytes']), *peaks)}"


def seconds(value: float) -> str:
    return f"{value:.1f} s" if value >= 1 else f"{value * 1e3:.0f} ms" if value >= 1e-3 else f"{value * 1e6:.0f} µs"


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count} bytes"


def first_results(r: Results) -> str:
    cold, warm = r["start-up"]["cold"], r["start-up"]["warm"]
    rows = [
        (name, seconds(c["seconds"]), seconds(warm[name]["seconds"]), "; ".join(map(size, c.get("bytes", []))))
        for name, c in cold.items()
    ]
    return table("First result, imports aside | Empty cache | Warm cache | Extra memory at 8,192; 65,536 keys", rows)


def host(r: Results) -> str:
    linear, decode = r["host"][0]["host_us"], r["attention decode"][1]["host_us"]
    packing, prewarm = r["start-up"]["packing"], r["prewarm"]
    config = prewarm["large config"]
    rows = [
        (
            "Host time of an eager `nk.linear`, 4096 x 4096, one row",
            "{ours:.0f} µs; Humming {humming:.0f}, `torch.mm` {cublas:.0f}".format(**linear),
        ),
        ("Host time of an eager attention call in decode", "{ours:.0f} µs; FA3 {fa3:.0f}".format(**decode)),
        (
            f"Packing a weight of {size(packing['bytes'])}",
            f"{seconds(packing['seconds'])}; {packing['extra'] / packing['bytes']:.2f}{X} its size, with the result",
        ),
        (
            f"Prewarming Qwen3.8-27B for one GPU and dtype, {prewarm['cold']['kernels']} kernels",
            f"{seconds(prewarm['cold']['seconds'])}; {seconds(prewarm['warm']['seconds'])} when repeated",
        ),
        ("A cache lookup among 10 entries; among 10,000", "; ".join(map(seconds, prewarm["lookups"]))),
        (f"Listing layers from a quant config of {size(config['bytes'])}", seconds(config["seconds"])),
    ]
    return table("What | Figure", rows)


def tuning(r: Results) -> str:
    keys = "rule", "tuned", "scrambled", "worst loss"
    rows = [
        (arch, found["layers"], *(f"{found[key]:.3f}" for key in keys), f"{found['best gain']:.2f}{X}")
        for arch, found in r["tuning"].items()
    ]
    header = "Planned for | Layers | The rule | Tuned | Tuned from scrambled estimates | Tuned over the rule, at worst"
    model = r["tuned model"]
    return (
        f"{machine(r['tuning machine'])}\n\n{table(f'{header} | Best gain', rows)}\n\n"
        f"Tuning Llama-3.1-8B's {model['layers']} layers in NVFP4 takes {model['seconds']:.0f} s. Its timed calls gain "
        f"{model['mean gain']:.2f}{X} in the geometric mean, and at most {model['best gain']:.2f}{X}."
    )


BLOCKS: dict[str, Callable[[Results], str]] = {
    "machine": lambda r: machine(r["machine"]),
    "headlines": headlines,
    "engine machine": lambda r: machine(r["engine machine"]),
    "vllm": in_vllm,
    "step shares": step_shares,
    "kernels": kernels,
    "linear": linear_summary,
    "few rows": lambda r: few_rows(r["decode"] + r["fp8"], {"ours": "Ours", "humming": "Humming", "cublas": "cuBLAS"}),
    "more rows": lambda r: by_rows(rows_in(r["wide"], 17, 4096), lambda c: f"{us(c)} ({speed([c], 'humming')})"),
    "invariance": lambda r: by_rows(r["invariant"], lambda c: relative_time(c, r["wide"])),
    "formats": lambda r: by_rows(r["formats"], lambda c: speed([c], "floor" if c["rows"] <= 16 else "cublas")),
    "fp8": lambda r: by_rows(r["a8"], lambda c: f"{us(c)} ({speed([c], 'cutlass', 'deepgemm')})"),
    "fp8 four bits": fp8_four_bits,
    "fp8 experts": fp8_experts,
    "integers": integers,
    "integer rows": lambda r: by_rows(r["int4"], lambda c: f"{us(c)} ({speed([c], 'humming')})"),
    "integer experts": integer_experts,
    "fp4": lambda r: (
        by_rows(r["mm_fp4"], lambda c: f"{us(c)} ({speed([c], 'floor')})")
        + f"\n\nThe geometric mean is {speed(r['mm_fp4'], 'floor')} of the floor."
    ),
    "fp4 wide": lambda r: by_rows(r["mm_fp4 wide"], lambda c: f"{us(c)} ({relative_time(c, r['wide'])})"),
    "prefill": lambda r: attention([cell for cell in r["prefill"] if "floor" not in cell["us"]], r),
    "decode": lambda r: attention([c for c in r["attention decode"] + r["prefill"] if "floor" in c["us"]], r),
    "engine batches": engine_batches,
    "mixed in vllm": mixed_in_vllm,
    "latent": latent,
    "wide heads": wide_heads,
    "layers": lambda r: by_batch(r["step"], "A layer (of the floor)", "floor"),
    "router": lambda r: by_batch(r["router"], "Router", "torch's matmul"),
    "experts": experts,
    "decode step": decode_step,
    "model": model,
    "first results": first_results,
    "tuning": tuning,
    "host": host,
}


def filled(page: str, results: Results) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- figures: {match[1]} -->\n\n{BLOCKS[match[1]](results)}\n\n<!-- end -->"

    return re.sub(r"<!-- figures: ([\w ]+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    from nvrtc_kernels.tools.bench import linear, plot

    results = json.loads(RESULTS.read_text())
    for path in PAGES:
        path.write_text(filled(path.read_text(), results))
    plot.draw([linear.Cell(**cell) for cell in results["wide"]], results["machine"]["gpu"], ROOT / "docs" / "speed.png")
