"""The figure that every plot uses (the `plot` extra)."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanolook.errors import require
from nanolook.storage.files import replacing


def require_plotting(path: Path | None) -> None:
    """Call this before the work, so that a plot that cannot be made fails early."""
    if path:
        require(importlib.util.find_spec("matplotlib"), "plots need: pip install matplotlib")
        require(path.suffix in (".png", ".svg", ".pdf"), f"{path}: name a .png, .svg or .pdf file")


@contextmanager
def figure(path: Path, panels: int = 1) -> Iterator[list[Any]]:
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(2 + 4 * panels, 3.2), layout="constrained")
    axes = list(canvas.subplots(1, panels, squeeze=False)[0])
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    yield axes
    with replacing(path.resolve()) as partial:
        canvas.savefig(partial, format=path.suffix[1:], dpi=110)
