"""Several runs' metrics.jsonl, side by side."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from nanolook.errors import require
from nanolook.measuring.plots import add_legend, figure, label
from nanolook.training.metrics import METRICS, is_loss, read_metrics

Curves = dict[str, dict[int, float]]  # each metric's value by step


def read_runs(paths: Sequence[Path]) -> dict[str, Curves]:
    """Each run's curves, by its name. A path is a run's folder, or its metrics file."""
    runs = {}
    for path in paths:
        file = path / METRICS if path.is_dir() else path
        require(file.exists(), f"{file}: no such file; give a run's out_dir")
        curves: Curves = {}
        for _, record in read_metrics(file.read_bytes(), file):
            for key, value in record.items():
                if key != "step" and type(value) in (int, float) and math.isfinite(value):
                    curves.setdefault(key, {})[record["step"]] = value
        require(any(map(is_loss, curves)), f"{file} holds no loss yet")
        name = str(file.parent if file.name == METRICS else file)
        runs[name] = {key: dict(sorted(curve.items())) for key, curve in curves.items()}
    return runs


def tabulate(runs: dict[str, Curves]) -> list[dict[str, Any]]:
    """A row for each run: its final losses, its best validation losses, and its median speed."""
    rows = []
    for name, curves in runs.items():
        row: dict[str, Any] = {"run": name, "steps": max(map(max, curves.values()))}
        for key in filter(is_loss, curves):
            row[key] = curves[key][max(curves[key])]
            if key.startswith("val_"):
                step = min(curves[key], key=curves[key].__getitem__)
                row |= {f"best {key}": curves[key][step], f"best {key} at": step}
        if "tokens_per_s" in curves:
            row["tokens/s"] = float(median(curves["tokens_per_s"].values()))
        rows.append(row)
    return rows


def plot_runs(path: Path, runs: dict[str, Curves]) -> None:
    """Draws a panel for each loss. A run has the same colour in every panel."""
    keys = list(dict.fromkeys(key for curves in runs.values() for key in curves if is_loss(key)))
    lines = {}
    with figure(path, len(keys), runs) as panels:
        for axes, key in zip(panels, keys, strict=True):
            axes.set(xlabel="step", ylabel=label(key))
            for number, (name, curves) in enumerate(runs.items()):
                if curve := curves.get(key):
                    marker = "o" if key.startswith("val_") or len(curve) == 1 else ""
                    points = list(curve), list(curve.values())
                    (lines[name],) = axes.plot(*points, f"C{number}", marker=marker, markersize=3)
        add_legend(panels[0], lines)
