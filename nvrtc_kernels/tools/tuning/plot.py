"""The rule's time, the tuned time and the floor, one panel per layer."""

from pathlib import Path

from ..bench.plot import panels, save
from .run import Report

_STYLES = {"rule_us": ("rule", "#d9730d"), "tuned_us": ("tuned", "#0b6bcb"), "floor_us": ("read floor", "#707070")}


def draw(report: Report, path: Path) -> None:
    layers = [layer for layer in report.layers if layer.timings]
    figure = panels(len(layers))
    for layer, axes in zip(layers, figure.axes, strict=True):
        sizes = [timing.size for timing in layer.timings]
        # Attention's calls differ in more than their size, so no line joins them.
        style = ".-" if sizes == sorted(sizes) else "o"
        for name, (label, colour) in _STYLES.items():
            axes.plot(sizes, [getattr(timing, name) for timing in layer.timings], style, color=colour, label=label)
        axes.set_yscale("log")
        axes.set_title(layer.layer, fontsize="small")
    save(figure, path, report.gpu, "rows, tokens or keys", "microseconds per call")
