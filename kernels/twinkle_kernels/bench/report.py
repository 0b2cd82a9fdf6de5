"""Measurements as tables and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinkle_kernels.bench.cases import OURS
from twinkle_kernels.bench.measure import PASSES
from twinkle_kernels.bench.suite import Row

_HEADER = ("contender", "fwd ms", "fwd MiB", "fwd error", "fwd+bwd ms", "fwd+bwd MiB", "fwd+bwd error", "time / ours")
_FORMATS = {"ms": ",.3f", "extra_mib": ",.1f", "error": ".1e"}
_BOTH = PASSES[-1]


def why_unmeasured(row: Row) -> str | None:
    return next((f"{label}: {row[label]}" for label in ("skipped", "failed") if label in row), None)


def tables(rows: Sequence[Row]) -> str:
    return "\n\n".join(f"{title}\n{_table(group)}" for title, group in _by_problem(rows).items())


def _by_problem(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"{row['op']}, {row['size']}: {row['shape']}", []).append(row)
    return groups


def _label(row: Row) -> str:
    return f"{row['contender']} ({row['backend']})" if "backend" in row else row["contender"]


def _table(rows: list[Row]) -> str:
    our_ms = next((row[_BOTH]["ms"] for row in rows if row["contender"] == OURS and _BOTH in row), None)
    width = max(map(len, [_HEADER[0], *map(_label, rows)]))
    lines = [[_HEADER[0].ljust(width), *_HEADER[1:]]]
    for row in rows:
        reason = why_unmeasured(row)
        lines.append([_label(row).ljust(width), *([reason] if reason else _figures(row, our_ms))])
    return "\n".join("  ".join(line) for line in lines)


def _figures(row: Row, our_ms: float | None) -> list[str]:
    values = [(row[name][key], spec) for name in PASSES for key, spec in _FORMATS.items()]
    values.append((row[_BOTH]["ms"] / our_ms if our_ms else None, ".2f"))
    cells = ("-" if value is None else format(value, spec) for value, spec in values)
    return [cell.rjust(len(title)) for cell, title in zip(cells, _HEADER[1:], strict=True)]


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Bars of time and memory for the forward and backward pass, a pair of panels for each op and size."""
    from matplotlib.figure import Figure

    groups = _by_problem(rows)
    heights = [1 + 0.25 * len(group) for group in groups.values()]
    figure = Figure(figsize=(12, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (name, group), (time, memory) in zip(groups.items(), panels, strict=True):
        _bars(time, group, "ms", "ms, forward and backward")
        _bars(memory, group, "extra_mib", "extra MiB")
        time.set_title(name, loc="left", fontsize=10)
        time.invert_yaxis()
    figure.savefig(path, dpi=100)


def _bars(axes: Any, rows: list[Row], key: str, unit: str) -> None:
    values = [row.get(_BOTH, {}).get(key) for row in rows]
    colours = ["tab:blue" if row["contender"] == OURS else "silver" for row in rows]
    bars = axes.barh([_label(row) for row in rows], [value or 0 for value in values], color=colours)
    labels = [
        (why_unmeasured(row) or "")[:50] if value is None else format(value, _FORMATS[key])
        for row, value in zip(rows, values, strict=True)
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.set_xlabel(unit, fontsize=8)
