"""A run's metrics on disk: metrics.jsonl, and TensorBoard's files if they are asked for."""

import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from nanolook.errors import naming, require
from nanolook.storage.files import parse_object, replacing
from nanolook.storage.typed import Count, typed

METRICS = "metrics.jsonl"


class _Line(TypedDict):
    step: Count


def is_loss(name: str) -> bool:
    return "loss" in name or name == "val_kl"


def read_metrics(content: bytes, path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line, and its record."""
    lines = content.split(b"\n")
    if not lines[-1].rstrip().endswith(b"}"):  # a kill cut it short
        lines.pop()
    for number, line in enumerate(lines, 1):
        if text := line.decode("utf-8-sig", "replace").strip():
            where = f"{path}, line {number}"
            record = parse_object(text, where)
            with naming(where):
                record = typed(record, _Line, "")
            yield line + b"\n", record


class Metrics:
    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        """Drops the records after `step`, since a resumed run writes them again."""
        self.path = folder / METRICS
        self.board = None
        self.found = self.path.read_bytes() if self.path.exists() else None
        records = read_metrics(self.found or b"", self.path)
        kept = [line for line, record in records if record["step"] <= step]
        if tensorboard:
            installed = importlib.util.find_spec("tensorboard")
            require(installed, "train.tensorboard needs a package: pip install tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        with replacing(self.path) as partial:
            partial.write_bytes(b"".join(kept))

    def undo(self) -> None:
        """Puts back the file that was found. It writes in place, since the disk may be full."""
        if self.found is not None:
            with open(self.path, "r+b") as file:
                file.write(self.found)
                file.truncate()

    def append(self, step: int, values: dict[str, float]) -> None:
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | values) + "\n")
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
