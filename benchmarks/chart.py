"""The chart in docs/benchmarks.md."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = ("Durable save", "Restore, cold cache", "Restore, warm cache")


def draw(samples: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        medians = {name: statistics.median(times) for name, times in samples[title].items()}
        if raw := [medians.pop(name) for name in list(medians) if name.startswith("raw")]:
            medians["fastest raw write"] = min(raw)
        colours = ["#0b7285" if name.startswith("ckptkit") else "#adb5bd" for name in medians]
        axes.bar_label(axes.barh(list(medians), list(medians.values()), color=colours), fmt="%.2f", padding=3)
        axes.set(title=title, xlabel="seconds, median", xlim=(0, max(medians.values()) * 1.2))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
