"""A benchmark's result is a few named tables. This file turns them into Markdown and a plot."""

import itertools
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanolook.escaping import one_line
from nanolook.measuring.plots import add_legend, figure, label

Row = dict[str, Any]  # a line of a table, whose first value is its name
Tables = dict[str, list[Row]]
LINEAR_BELOW = 1e-5  # on a logarithmic axis, so that it can show a zero
MARKERS = "os^vDPX*"
APART = 0.014  # of the largest x


@dataclass
class Result:
    tables: Tables
    plotted: list[str]  # the columns of the first table that --plot shows
    x_axis: str | None = None  # plot curves against this column, in place of bars
    scatters: bool = False  # plot points in place of curves, with x on a logarithmic axis
    panels: Tables | None = None  # plot these side by side, each row as a point and its interval


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    chips = re.findall("model name\t: (.*)", info.read_text()) if info.exists() else []
    chip = chips[0] if chips else platform.machine()
    return f"{chip}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    # Backslashes before a bar are doubled, or they would undo its escape.
    return "" if value is None else re.sub(r"(\\*)\|", r"\1\1\\|", one_line(value))


def markdown(heading: str, tables: Tables) -> str:
    lines = [heading]
    for name, rows in tables.items():
        columns = list(dict.fromkeys(key for row in rows for key in row))
        body = [[_cell(row.get(column)) for column in columns] for row in rows]
        head = [_cell(column) for column in columns]
        lines += ["", name, ""]
        lines += [f"| {' | '.join(line)} |" for line in (head, ["---"] * len(columns), *body)]
    return "\n".join(lines)


def _name(row: Row) -> str:
    return str(next(iter(row.values())))


def plot(path: Path, result: Result) -> None:
    """Draws the first table, with one panel for each plotted column."""
    if result.panels and result.x_axis:
        _plot_intervals(path, result.panels, result.x_axis, *result.plotted)
        return
    rows = next(iter(result.tables.values()))
    with figure(path, len(result.plotted), map(_name, rows)) as panels:
        for axes, column in zip(panels, result.plotted, strict=True):
            if result.x_axis and result.scatters:
                _plot_points(axes, rows, result.x_axis, column)
            elif result.x_axis:
                _plot_curves(axes, rows, result.x_axis, column, named=axes is panels[0])
            else:
                _plot_bars(axes, rows, column, named=axes is panels[0])


def _plot_intervals(path: Path, tables: Tables, x: str, y: str) -> None:
    """Points with the same x stand a little apart, so that their intervals can be seen."""
    with figure(path, len(tables), map(_name, next(iter(tables.values())))) as panels:
        for axes, (title, rows) in zip(panels, tables.items(), strict=True):
            ticks = sorted({row[x] for row in rows})
            points = {}
            for row, marker in zip(rows, itertools.cycle(MARKERS)):
                alike = [each for each in rows if each[x] == row[x]]
                shift = (alike.index(row) - (len(alike) - 1) / 2) * APART * ticks[-1]
                interval = row[f"{y} ±"]
                points[_name(row)] = axes.errorbar(row[x] + shift, row[y], interval, fmt=marker)
            axes.set(title=title, xlabel=x, ylabel=y, xticks=ticks)
            axes.sharey(panels[0])
            axes.autoscale()
        add_legend(panels[-1], points, loc="upper left", bbox_to_anchor=(1, 1))


def _plot_bars(axes: Any, rows: Sequence[Row], column: str, named: bool) -> None:
    values = [row.get(column) or 0 for row in rows]
    bars = axes.barh(range(len(rows)), values, color="#3b7ea1")
    labels = [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" if v else "" for v in values]
    axes.bar_label(bars, labels, padding=3)
    axes.set_yticks(range(len(rows)), [label(_name(row)) if named else "" for row in rows])
    axes.set(xlabel=column, ylim=(len(rows) - 0.5, -0.5))
    axes.margins(x=0.15)


def _plot_curves(axes: Any, rows: Sequence[Row], x: str, y: str, named: bool) -> None:
    """Consecutive rows with the same name make one curve."""
    lines = {}
    for name, group in itertools.groupby(rows, _name):
        points = list(group)
        (lines[name],) = axes.plot([p[x] for p in points], [p[y] for p in points], marker="o")
    axes.set(xlabel=x, ylabel=y, xlim=0, ylim=0)
    axes.locator_params("x", integer=True)
    if named:
        add_legend(axes, lines)


def _plot_points(axes: Any, rows: Sequence[Row], x: str, y: str) -> None:
    """Rows with the same name get one colour. Our points at one x are named by their weights."""
    lines = {}
    for name in dict.fromkeys(map(_name, rows)):
        points = sorted((row[x], row[y]) for row in rows if _name(row) == name)
        (lines[name],) = axes.plot(*zip(*points, strict=True), "o")
    for own in (row for row in rows if _name(row) == _name(rows[0])):
        top = max(row[y] for row in rows if row[x] == own[x])
        where = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "size": "small"}
        axes.annotate(label(own["weights"]), (own[x], top), **where)
    axes.set_xscale("symlog", linthresh=LINEAR_BELOW)
    axes.margins(0.1, 0.15)
    axes.set(xlabel=x, ylabel=y, ylim=0)
    add_legend(axes, lines, loc="upper left", bbox_to_anchor=(1, 1))
