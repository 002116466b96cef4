"""A benchmark's result is a few named tables. Here they become Markdown and a plot."""

import itertools
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nanolook.measuring.plots import figure

Row = dict[str, Any]  # its first value names it
Tables = dict[str, list[Row]]
Result = tuple[Tables, list[str]]  # and the first table's columns to plot


def machine(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    chips = re.findall("model name\t: (.*)", info.read_text()) if info.exists() else []
    chip = f"{(chips or [platform.machine()])[0]}, {torch.get_num_threads()} threads"
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else chip
    return f"{chip}, torch {torch.__version__}"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value).replace("|", r"\|")


def markdown(heading: str, tables: Tables) -> str:
    lines = [heading]
    for name, rows in tables.items():
        columns = list(dict.fromkeys(key for row in rows for key in row))
        body = [[cell(row.get(column)) for column in columns] for row in rows]
        lines += ["", name, ""]
        lines += [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *body)]
    return "\n".join(lines)


def plot(path: Path, rows: Sequence[Row], columns: Sequence[str]) -> None:
    names = [str(next(iter(row.values()))) for row in rows]
    with figure(path, len(columns)) as panels:
        for axes, column in zip(panels, columns, strict=True):
            values = [row.get(column) or 0 for row in rows]
            bars = axes.barh(range(len(rows)), values, color="#3b7ea1")
            labels = [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" if v else "" for v in values]
            axes.bar_label(bars, labels, padding=3)
            axes.set_yticks(range(len(rows)), names if axes is panels[0] else [""] * len(rows))
            axes.set(xlabel=column, ylim=(len(rows) - 0.5, -0.5))
            axes.margins(x=0.15)


def plot_curves(path: Path, rows: Sequence[Row], columns: Sequence[str], against: str) -> None:
    """A line for each name, through its rows."""
    with figure(path, len(columns)) as panels:
        for name, group in itertools.groupby(rows, lambda row: next(iter(row.values()))):
            own = list(group)
            for axes, column in zip(panels, columns, strict=True):
                points = ([row[key] for row in own] for key in (against, column))
                axes.plot(*points, marker="o", label=name)
        for axes, column in zip(panels, columns, strict=True):
            axes.set(xlabel=against, ylabel=column, xlim=0, ylim=0)
            axes.locator_params("x", integer=True)
        panels[0].legend(frameon=False)
