"""The figure that every plot uses (the `plot` extra)."""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanolook.errors import require
from nanolook.escaping import one_line
from nanolook.storage.files import replacing

LABEL_INCHES = 2  # of a figure's width; longer labels make it wider
INCHES_A_LETTER = 0.07


def require_plotting(path: Path | None) -> None:
    """Call this before the work, so that a plot that cannot be made fails early."""
    if path:
        require(importlib.util.find_spec("matplotlib"), "plots need: pip install matplotlib")
        require(path.suffix in (".png", ".svg", ".pdf"), f"{path}: name a .png, .svg or .pdf file")


def label(name: str) -> str:
    """matplotlib would read what is between two dollar signs as a formula."""
    return one_line(name).replace("$", r"\$")


def add_legend(axes: Any, lines: dict[str, Any], **where: Any) -> None:
    """The names go in afterwards, since matplotlib leaves out any that starts with _."""
    legend = axes.legend(lines.values(), ["name"] * len(lines), frameon=False, **where)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(label(name))


@contextmanager
def figure(path: Path, panels: int = 1, names: Iterable[str] = ()) -> Iterator[list[Any]]:
    """It has room for the longest of the `names`."""
    from matplotlib.figure import Figure

    margin = max([LABEL_INCHES, *(INCHES_A_LETTER * len(label(name)) for name in names)])
    canvas = Figure(figsize=(margin + 4 * panels, 3.2), layout="constrained")
    axes = list(canvas.subplots(1, panels, squeeze=False)[0])
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    yield axes
    with replacing(path.resolve()) as partial:
        canvas.savefig(partial, format=path.suffix[1:], dpi=110)
