"""The picture of a run's loss, or of its reward."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinkle_mcore.trainer.run_folder import Row, headline

_SMOOTHED_POINTS = 50


def draw_loss(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would choose a back end for the caller's program
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5))
    axes = figure.subplots()
    name = headline(rows[0])
    steps, losses = _series([row for row in rows if name == "reward" or not row["skipped"]], name)
    window = len(steps) // _SMOOTHED_POINTS
    axes.plot(steps, losses, "-" if len(steps) > 1 else "o", alpha=0.3 if window > 1 else 1, label="training")
    if window > 1:
        means = (np.convolve(values, np.full(window, 1 / window), "valid") for values in (steps, losses))
        axes.plot(*means, color="C0", label=f"training, mean of {window} steps")
    steps, losses = _series(rows, f"eval_{name}")
    if steps:
        axes.plot(steps, losses, "o-", color="C1", markersize=4, label="evaluation")
    axes.set(xlabel="step", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right" if name == "reward" else "upper right")
    draft = path.with_name(f".{path.name}.incomplete")
    figure.savefig(draft, format="png", dpi=110)
    draft.replace(path)


def _series(rows: Sequence[Row], name: str) -> tuple[list[int], list[float]]:
    present = [row for row in rows if row.get(name) is not None]
    return [row["step"] for row in present], [row[name] for row in present]
