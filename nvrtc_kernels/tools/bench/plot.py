"""Speed against the number of rows, one panel per layer."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ...quant.formats import ceil_div
from .linear import Cell

_STYLES = {
    "ours": ("nvrtc_kernels", "#0b6bcb"),
    "humming": ("Humming", "#d9730d"),
    "cublas": ("cuBLAS, unquantised", "#707070"),
}


def draw(cells: Sequence[Cell], gpu: str, path: Path) -> None:
    layers: dict[str, list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: cell.rows):
        layers.setdefault(f"{cell.format} {cell.n} x {cell.k}, {cell.dtype}", []).append(cell)
    figure = panels(len(layers))
    for (title, series), axes in zip(layers.items(), figure.axes, strict=True):
        rows = [cell.rows for cell in series]
        for name, (label, colour) in _STYLES.items():
            if name in series[0].us:
                axes.plot(rows, [cell.us["cublas"] / cell.us[name] for cell in series], ".-", color=colour, label=label)
        axes.set(title=title, ylim=(0, None))
    save(figure, path, gpu, "rows (M)", "speed relative to cuBLAS")


def panels(count: int) -> Figure:
    columns = min(count, 4)
    lines = ceil_div(count, columns)
    figure = Figure(figsize=(3.4 * columns + 0.6, 2.8 * lines + 1), layout="constrained")
    for index in range(1, count + 1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.grid(alpha=0.3)
    return figure


def save(figure: Figure, path: Path, gpu: str, x_label: str, y_label: str) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, title=gpu)
    figure.supxlabel(x_label)
    figure.supylabel(y_label)
    figure.savefig(path, dpi=80)
