"""From a `layer_types` string to who reads whose keys and values, and the cyclic spans."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nanolook.errors import UserError, require

NOTATIONS = ("lckv", "cla", "index")
READER = 1  # what entries mean in the lckv and cla notations
TARGET = 2
NAMED = re.compile(r"(pizza|sandwich|lasagna)-(bottom|middle|top)-([0-9]+)")


@dataclass(frozen=True)
class Role:
    """One layer's part in a layout."""

    index: int
    source: int  # the layer whose K/V this one's queries read
    produces: bool  # some layer reads this one, so it has k_proj, v_proj and cache storage
    reads_itself: bool
    nodiag: bool  # a token sees only strictly earlier ones
    window: int | None  # a sliding layer sees keys at a distance below this


class Layout:
    def __init__(
        self, sources: Sequence[int], windows: Sequence[int | None], force_nodiag: bool
    ) -> None:
        self.force_nodiag = force_nodiag
        self.producers = sorted(set(sources))
        self.roles = [
            Role(i, source, i in sources, source == i, force_nodiag or source > i, window)
            for i, (source, window) in enumerate(zip(sources, windows, strict=True))
        ]
        # The layers in running order. A stage of several layers is a cyclic span.
        self.stages: list[range] = []
        start = top = 0
        for i, source in enumerate(sources):
            top = max(top, source)
            if top <= i:
                self.stages.append(range(start, i + 1))
                start = i + 1
        self.spans = [stage for stage in self.stages if len(stage) > 1]
        # For each span, the producers whose K/V one pass hands to the next.
        self.read_from_below = {
            span: sorted({sources[i] for i in span if sources[i] > i}) for span in self.spans
        }
        self.standard = not force_nodiag and all(
            role.reads_itself and role.window is None for role in self.roles
        )

    def without_gradient(self) -> list[int]:
        """The producers whose K/V get no gradient when only the last pass has one."""
        return [p for p in self.producers if all(r.source != p for r in self.roles[p:])]

    def __str__(self) -> str:
        """The layout in the `index` notation."""
        return "_".join(f"{role.source}{'s' if role.window else ''}" for role in self.roles)

    def picture(self) -> str:
        lines = {
            "layer": [str(role.index) for role in self.roles],
            "reads": str(self).split("_"),
            "K/V": ["#" if role.produces else "." for role in self.roles],
        }
        if self.spans:
            marks = {i: "-" for span in self.spans for i in span}
            marks |= {span[0]: "[" for span in self.spans} | {span[-1]: "]" for span in self.spans}
            lines["cycle"] = [marks.get(role.index, "") for role in self.roles]
        width = 1 + max(len(cell) for cells in lines.values() for cell in cells)
        return "\n".join(
            (f"{name:6}" + "".join(cell.rjust(width) for cell in cells)).rstrip()
            for name, cells in lines.items()
        )


def parse_layer_types(
    text: str | None, sharing: str | None, layers: int, target_layer: int | None = None
) -> tuple[list[int], list[bool]]:
    """Each layer's source, and whether it slides."""
    choices = "lckv, cla or index"
    require(sharing in (None, *NOTATIONS), f"sharing is {sharing!r}; use {choices}")
    if text is None:
        return list(range(layers)), [False] * layers
    if text[:1].isalpha():
        return named_sources(text, layers), [False] * layers
    require(sharing, f"layer_types {text} needs its notation: set sharing to {choices}")
    entries = text.split("_")
    require(
        len(entries) == layers,
        f"layer_types {text} has {len(entries)} entries but num_hidden_layers is {layers}; "
        "give one entry a layer, joined by _",
    )
    if sharing == "index":
        valid = [f"{i}{suffix}" for i in range(layers) for suffix in ("", "s")]
        hint = f"a layer from 0 to {layers - 1}, with s after it to slide"
    else:
        valid = ["0", "1", "2"]
        hint = "0, 1 or 2"
    for i, entry in enumerate(entries):
        require(entry in valid, f"layer_types entry {i} is {entry!r}; {sharing} takes {hint}")
    sources = [int(entry.rstrip("s")) for entry in entries]
    if sharing == "lckv":
        sources = lckv_sources(sources, target_layer)
    elif sharing == "cla":
        sources = cla_sources(sources)
    return sources, [entry.endswith("s") for entry in entries]


def lckv_sources(kinds: list[int], target: int | None) -> list[int]:
    layers = len(kinds)
    marked = [i for i, kind in enumerate(kinds) if kind == TARGET]
    require(len(marked) < 2, f"layer_types entries {marked} are each a target (2); keep one")
    if target is not None:
        require(
            -layers <= target < layers,
            f"target_layer is {target}; use a layer from {-layers} to {layers - 1}",
        )
        if marked and marked[0] != target % layers:
            raise UserError(
                f"layer_types entry {marked[0]} is the target (2) but target_layer is {target}; "
                f"set target_layer to {marked[0]} or leave it out"
            )
        marked = [target % layers]
    if READER in kinds and not marked:
        raise UserError(
            f"layer_types entry {kinds.index(READER)} reads the target, but there is none; "
            "mark one layer with 2 or set target_layer"
        )
    return [marked[0] if kind == READER else i for i, kind in enumerate(kinds)]


def cla_sources(kinds: list[int]) -> list[int]:
    require(
        kinds[0] != READER, "layer_types entry 0 is 1, but no layer lies below it; start with 2"
    )
    sources: list[int] = []
    for i, kind in enumerate(kinds):
        sources.append(sources[-1] if kind == READER else i)
    return sources


def named_sources(name: str, layers: int) -> list[int]:
    match = NAMED.fullmatch(name)
    if not match:
        raise UserError(
            f"layer_types {name!r} is no layout's name; write pizza, sandwich or lasagna, then "
            "bottom, middle or top, then the number of producers, as in sandwich-top-3"
        )
    shape = match[1]
    where = match[2]
    producers = int(match[3])
    require(1 <= producers <= layers, f"layer_types {name}: use 1 to {layers} producers")
    if shape == "lasagna":
        sizes = [layers // producers + (i < layers % producers) for i in range(producers)]
    else:
        above = (producers - 1) // 2 if shape == "sandwich" else 0
        sizes = [1] * (producers - 1 - above) + [layers - producers + 1] + [1] * above
    sources: list[int] = []
    for size in sizes:
        offset = {"bottom": 0, "middle": (size - 1) // 2, "top": size - 1}[where]
        if shape == "lasagna" and not sources:
            offset = 0
        sources += [len(sources) + offset] * size
    return sources
